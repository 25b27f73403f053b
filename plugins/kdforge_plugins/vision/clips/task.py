from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kdforge import Split, Task
from kdforge_plugins.tables.files import found_in
from kdforge_plugins.vision.classify.task import Classification
from kdforge_plugins.vision.clips.dataset import ClipSplit
from kdforge_plugins.vision.clips.sources import clip_at, clips_under
from kdforge_plugins.vision.images.sources import with_bits


class ClipClassification(Classification):
    """One class for each clip. An image model sees it frame by frame, and its outputs are averaged over time."""

    evaluators = (*Classification.evaluators, "temporal")
    predicts_at_once = 8

    def raw_form(self, spec: Any) -> Any:
        return Task.raw_form(self, spec)

    def example_item(self) -> str:
        return '"clip.mp4"'

    def samples_in(self, items: Any) -> Iterable[Any]:
        return Task.samples_in(self, items)

    def to_predict(self, items: Sequence[Any]) -> tuple[list[str], Split]:
        """Items are videos, folders of frames, or folders of either."""

        def at(path: Path) -> list[str]:
            return [clip for _, clip in clips_under(path)] if path.is_dir() else [str(path)]

        paths = [path for item in items for path in found_in(item, at, "clips")]
        clips = with_bits(list(map(clip_at, paths)), self.facts)
        return paths, ClipSplit(clips, np.full(len(paths), -1), frames=self.facts["frames"])
