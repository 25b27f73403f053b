import random
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from kdforge_plugins.tables.archives import unpacked
from kdforge_plugins.tables.files import files_under
from kdforge_plugins.tables.labelled import ClassDataset
from kdforge_plugins.tables.rows import Row
from kdforge_plugins.vision.clips.sources import Video, clip_at, clips_under, is_video
from kdforge_plugins.vision.datasets.files import starts_with_images
from kdforge_plugins.vision.datasets.folder import ClassLevel, InFolders
from kdforge_plugins.vision.datasets.pictured import Pictured
from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.sizing import Sizing
from kdforge_plugins.vision.images.split import ImageSplit, Pictures
from kdforge_plugins.vision.images.threads import mapped

VERSION = 2  # of stored outputs: raise it whenever the same clip would give other frames


@dataclass(eq=False, kw_only=True)
class ClipSplit(ImageSplit):
    """Batches are (B, frames, H, W, channels). A view makes one set of choices for all its frames."""

    frames: int

    def code_versions(self) -> object:
        decoder = any(isinstance(clip, Video) for clip in self.sources) and version("av")
        return super().code_versions(), self.frames, decoder, VERSION

    def _sample_shape(self, spec: ImageSpec) -> tuple[int, ...]:
        return self.frames, *spec.size, spec.channels

    def _pictures(self, rows: list[int], number: int, sizings: list[Sizing]) -> Pictures:
        def sized(row: int, clip: Any) -> Pictures:
            phase = random.Random(f"{self.seed_of(row, number)}/time").random() if self.augment else 0.5
            with clip.with_filename():
                frames = clip.frames(self.frames, phase)
            return [list(map(sizing, frames)) for sizing in sizings]

        clips = mapped(sized, rows, [self.sources[row] for row in rows])
        return [[frame for clip in each for frame in clip] for each in zip(*clips, strict=True)]


@dataclass(eq=False, kw_only=True)
class Clips(InFolders, Pictured, ClassDataset):
    """Clips in a folder for each class, with or without `train`, `val` and `test` folders above those.

    A clip is a folder of frames, or a video file, which needs `kdforge[video]`. Clips outside any class folder, or in
    one named `unlabelled`, have no label.
    """

    task, noun = "clip_classification", "clips"

    class_level: ClassLevel = None
    frames: Annotated[int, Field(ge=2, le=256), "taken from each clip, evenly spaced"] = 8
    augment: Augment = Augment()

    @classmethod
    def fits(cls, path: Path) -> float:
        """Folders of frames look just like folders of images, which are the likelier."""
        if not (path := unpacked(path)).is_dir():
            return 0
        has_videos = any(is_video(file) for _, file in islice(files_under(path), 100))
        return 2.5 if has_videos and not starts_with_images(path) else 0.5

    def rows(self) -> list[Row]:
        self.facts = {"frames": self.frames}
        return self.rows_in_folders(clips_under, clip_at, self.class_level)

    def new_split(self, sources: list[Any], labels: np.ndarray, contents: str, training: bool) -> ClipSplit:
        return ClipSplit(sources, labels, contents, self.augment if training else None, self.seed, frames=self.frames)
