"""Decoded images on disk, so that each is decoded once: a folder for each data set and sizing, full of shards.

A shard never changes once it has its name, so workers, runs and machines share them with no locks.
"""

import json
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import batched
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from kdforge import Console, digest, replacing
from kdforge_plugins.vision.images import decode
from kdforge_plugins.vision.images.sizing import WHOLE, Sizing
from kdforge_plugins.vision.images.sources import Source
from kdforge_plugins.vision.images.threads import mapped

VERSION = 1  # of stored pixels: raise it whenever a sizing would keep others
_SHARD_BYTES, _CHUNK = 64_000_000, 128
_DISK_SHARE = 0.5  # of what is free; the rest is for the teacher's outputs and the checkpoints
_PARTS = ("contents", "shapes", "pixels")


class _Shards:
    """Those of one folder, memory-mapped, with an index by the images' contents."""

    def __init__(self, paths: list[Path]) -> None:
        found = {path: parts for path in paths if (parts := _read(path))}
        self.paths, self._pixels = list(found), [pixels for *_, pixels in found.values()]
        self.nbytes = sum(pixels.nbytes for pixels in self._pixels)
        contents, places = [np.zeros((0, 16), np.uint8)], [np.zeros((0, 5), np.int64)]
        for number, (own, shapes, _) in enumerate(found.values()):
            sizes = shapes.prod(1)
            contents.append(own)
            places.append(np.column_stack([np.full(len(own), number), sizes.cumsum() - sizes, shapes]))
        self._contents, firsts = np.unique(np.concatenate(contents).view("S16")[:, 0], return_index=True)
        self._places: Any = np.concatenate(places)[firsts]

    def __len__(self) -> int:
        return len(self._contents)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shards, (self.paths,)

    def find(self, content: bytes) -> np.ndarray | None:
        at = self._contents.searchsorted(content)
        if self._contents[at : at + 1].tobytes() != content or not content:
            return None
        number, start, height, width, channels = self._places[at].tolist()
        return self._pixels[number][start : start + height * width * channels].reshape(height, width, channels)


@dataclass
class PixelStore:
    """`name` tells the data set. What the store lacks is decoded when it is asked for, to the same pixels."""

    name: str = ""
    budget_gb: float = 0.0
    _shards: dict[Sizing, _Shards] = field(default_factory=dict)

    def find(self, source: Source, sizing: Sizing) -> np.ndarray | None:
        if sizing not in self._shards:
            return None
        whole = self._shards[WHOLE].find(source.content)
        if whole is not None and sizing.keeps(whole.shape):
            return whole
        return self._shards[sizing].find(source.content)

    def fill(self, sources: Sequence[Source], sizing: Sizing, cache: Path, console: Console, writes: bool) -> None:
        """Open what is stored, and if this process `writes`, add what is lacking while the budget lasts."""
        if not (self.budget_gb and sources and sources[0].content):
            return
        code = VERSION, decode.VERSION, sources[0].bits, [version(name) for name in ("pillow", "timm", "torch")]
        folders = {each: cache / digest(self.name, each, code) for each in (WHOLE, sizing)}
        for each, folder in folders.items():
            self._open(each, folder, checks=writes)
        lacking = {source.content: source for source in sources if self.find(source, sizing) is None}
        if not (writes and lacking):
            return
        with console.progress("Decoding images", len(lacking), "images") as meter:
            why_not = self._write(_decoded(list(lacking.values()), sizing, meter.advance), folders, cache)
        for each, folder in folders.items():
            self._open(each, folder)
        if why_not:
            count = sum(self.find(source, sizing) is None for source in lacking.values())
            console.note(f"{count:,} images are decoded anew for every view: {why_not}.")

    def _open(self, sizing: Sizing, folder: Path, checks: bool = False) -> None:
        if checks:  # each shard is read through once a run
            known = self._shards[sizing].paths if sizing in self._shards else []
            mapped(_remove_if_damaged, set(folder.glob("*.safetensors")) - set(known), threads=joblib.cpu_count())
        self._shards[sizing] = shards = _Shards(sorted(folder.glob("*.safetensors")))
        if shards.paths:
            with suppress(OSError), replacing(folder / "about.json") as draft:  # its time is the entry's last use
                draft.write_text(json.dumps({"model": f"{Path(self.name).name} {sizing}", "samples": len(shards)}))

    def _write(
        self, decoded: Iterator[tuple[Sizing, bytes, np.ndarray]], folders: dict[Sizing, Path], cache: Path
    ) -> str:
        """Returns why it stopped early, if it did."""
        budget = self.budget_gb * 1e9 - sum(shards.nbytes for shards in self._shards.values())
        waiting: dict[Sizing, dict[bytes, np.ndarray]] = {sizing: {} for sizing in folders}
        sizes, why_not = dict.fromkeys(folders, 0), ""
        try:
            cache.mkdir(parents=True, exist_ok=True)
            room = min(budget, shutil.disk_usage(cache).free * _DISK_SHARE)
            reason = f"data.cache_gb is {self.budget_gb:g}" if room == budget else f"the disk at {cache} is nearly full"
            for sizing, content, pixels in decoded:
                if (room := room - pixels.nbytes) < 0:
                    why_not = reason
                    break
                waiting[sizing][content] = pixels
                sizes[sizing] += pixels.nbytes
                if sizes[sizing] >= _SHARD_BYTES:
                    _write_shard(folders[sizing], waiting[sizing])
                    waiting[sizing], sizes[sizing] = {}, 0
            for sizing, images in waiting.items():
                _write_shard(folders[sizing], images)
        except (OSError, SafetensorError) as error:
            return f"they can't be written to {cache} ({error})"
        return why_not


def decoded_for(source: Source, sizing: Sizing) -> tuple[Sizing, np.ndarray]:
    """The pixels, after the sizing that they are kept under."""
    with source.with_filename():
        image = source.image(sizing.least_side)
    return WHOLE if sizing.keeps(image.size) and "reduced" not in image.info else sizing, sizing(image)


def _decoded(
    sources: list[Source], sizing: Sizing, advance: Callable[[int], None]
) -> Iterator[tuple[Sizing, bytes, np.ndarray]]:
    for chunk in batched(sources, _CHUNK, strict=False):
        decoded = mapped(decoded_for, chunk, [sizing] * len(chunk), threads=joblib.cpu_count())
        for source, (kept_as, pixels) in zip(chunk, decoded, strict=True):
            yield kept_as, source.content, pixels
        advance(len(chunk))


def _write_shard(folder: Path, images: dict[bytes, np.ndarray]) -> None:
    if not images:
        return
    parts: list[np.ndarray] = [
        np.frombuffer(b"".join(images), np.uint8).reshape(len(images), -1),
        np.array([pixels.shape for pixels in images.values()], np.int64),
        np.concatenate([pixels.ravel() for pixels in images.values()]),
    ]
    with replacing(folder / _name_of(parts)) as draft:
        save_file(dict(zip(_PARTS, parts, strict=True)), draft)


def _name_of(parts: list[np.ndarray]) -> str:
    """A shard's name is its checksum."""
    return f"{digest([zlib.crc32(part.data) for part in parts])}.safetensors"


def _read(path: Path) -> list[np.ndarray]:
    with suppress(OSError, RuntimeError, SafetensorError), safe_open(path, "pt") as file:
        return [file.get_tensor(name).numpy() for name in _PARTS]
    return []


def _remove_if_damaged(path: Path) -> None:
    if _name_of(_read(path)) != path.name:
        path.unlink(missing_ok=True)
