"""Where a clip's frames come from: a folder of images, or a video file."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image
from timm.utils import natural_key

from kdforge import digest, require
from kdforge_plugins.tables.files import files_under
from kdforge_plugins.tables.layout import Listing
from kdforge_plugins.vision.datasets.files import is_image
from kdforge_plugins.vision.images.decode import BadImage
from kdforge_plugins.vision.images.likeness import likeness
from kdforge_plugins.vision.images.sources import File, Source, file_hash

_MOST_FRAMES = 20_000
_TELLING_FRAMES = 4  # that copies of a clip are found by
_VIDEO_ENDINGS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg")
# Left to guess, FFmpeg would take a playlist for a video, and open the files and addresses in it.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts"}


def is_video(path: str) -> bool:
    return path.lower().endswith(_VIDEO_ENDINGS)


def moments(length: int, count: int, phase: float) -> list[int]:
    """A frame from each of `count` equal parts, `phase` of the way through it."""
    if not 2 <= length <= _MOST_FRAMES:
        raise BadImage(f"a clip has 2 to {_MOST_FRAMES:,} frames, and this has {length:,}")
    return [min(int((part + phase) * length / count), length - 1) for part in range(count)]


class Clip(Source):
    def frames(self, count: int, phase: float = 0.5) -> list[Image.Image]:
        raise NotImplementedError

    def image(self, least_side: float = float("inf")) -> Image.Image:
        return self.frames(1)[0]


class Frames(Clip):
    """Images in the order of the numbers in their names, so that 9 comes before 10."""

    def __init__(self, folder: str) -> None:
        self.name = folder
        paths = [path for parts, path in files_under(Path(folder)) if not parts and is_image(path)]
        self._files = list(map(File, sorted(paths, key=natural_key)))

    def frames(self, count: int, phase: float = 0.5) -> list[Image.Image]:
        images = []
        for moment in moments(len(self._files), count, phase):
            with _naming(self._files[moment]) as file:
                file.bits = self.bits
                images.append(file.image())
        return images

    def stamp(self) -> str | None:
        stamps = [(file.name, file.stamp()) for file in self._files]
        return digest(stamps) if all(stamp for _, stamp in stamps) else None

    @property
    def changed_ns(self) -> int:
        return max(file.changed_ns for file in self._files)

    def checked_hash(self) -> bytes:
        hasher, telling = hashlib.sha256(), self.frames(_TELLING_FRAMES, phase=1)
        for file in self._files:
            with _naming(file):
                hasher.update(file.checked_hash()[:16])
        return hasher.digest()[:16] + likeness(telling)


@contextmanager
def _naming(file: File) -> Iterator[File]:
    try:
        yield file
    except BadImage as error:
        raise BadImage(f"{Path(file.name).name}: {error}") from error


class Video(Clip, File):
    def __init__(self, path: str) -> None:
        require("av", "video", key="")
        File.__init__(self, path)

    @contextmanager
    def _stream(self) -> Iterator[Any]:
        av = require("av", "video", key="")
        try:
            with self.opened() as file, av.open(file, container_options=_CONTAINERS) as container:
                if not container.streams.video:
                    raise BadImage("holds no video")
                yield container.streams.video[0]
        except av.FFmpegError as error:
            raise BadImage(f"not a readable video ({error.strerror})") from error

    def frames(self, count: int, phase: float = 0.5) -> list[Image.Image]:
        with self._stream() as stream:  # many files don't state their length, and counting packets decodes nothing
            length = sum(1 for packet in stream.container.demux(stream) if packet.size and not packet.is_discard)
        wanted, images, frame = moments(length, count, phase), list[Image.Image](), None
        with self._stream() as stream:
            for number, frame in enumerate(stream.container.decode(stream)):
                images += [_upright(frame)] * wanted.count(number) if number in wanted else []
                if len(images) == count:
                    break
        if frame is None:
            raise BadImage("has no frame that can be decoded")
        return images + [_upright(frame) for _ in wanted[len(images) :]]  # a packet may hold no whole frame

    def checked_hash(self) -> bytes:
        telling = self.frames(_TELLING_FRAMES, phase=1)  # decodes all of it
        with self.opened() as file:
            content = file_hash(file)
        return content + likeness(telling)


def _upright(frame: Any) -> Image.Image:
    return frame.to_image().rotate(frame.rotation, expand=True)


def clip_at(path: str) -> Clip:
    return Frames(path) if os.path.isdir(path) else Video(path)  # noqa: PTH112


def clips_under(folder: Path) -> Listing:
    """Each video, and each folder of images. Images beside videos, or above other clips, are no frames."""
    videos, framed = [], defaultdict[tuple[str, ...], bool](bool)
    for parts, path in files_under(folder):
        if is_video(path):
            videos.append((parts, path))
        elif not framed[parts]:
            framed[parts] = is_image(path)
    folders = [parts for parts, has_images in framed.items() if has_images]
    places = [parts for parts, _ in videos] + [parts[:-1] for parts in folders if parts]
    above = {parts[:depth] for parts in places for depth in range(len(parts) + 1)}
    return videos + [(parts[:-1], str(folder.joinpath(*parts))) for parts in folders if parts not in above]
