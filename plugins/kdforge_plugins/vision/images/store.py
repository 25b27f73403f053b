"""Decoded images on disk, so that each is decoded once: a folder for each data set and sizing, full of shards."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import batched
from pathlib import Path

import joblib
import numpy as np
from safetensors import SafetensorError

from kdforge import Console, Shards, digest, replacing
from kdforge_plugins.vision.images import decode
from kdforge_plugins.vision.images.sizing import WHOLE, Sizing
from kdforge_plugins.vision.images.sources import Source
from kdforge_plugins.vision.images.threads import mapped

VERSION = 1  # of stored pixels: raise it whenever a sizing would keep others
_SHARD_BYTES, _CHUNK = 64_000_000, 128
_DISK_SHARE = 0.5  # of what is free; the rest is for the teacher's outputs and the checkpoints


@dataclass
class PixelStore:
    """`name` tells the data set. What the store lacks is decoded when it is asked for, to the same pixels."""

    name: str = ""
    budget_gb: float = 0.0
    _shards: dict[Sizing, Shards] = field(default_factory=dict)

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
            mapped(Shards.check, Shards.paths_in(folder) - set(known), threads=joblib.cpu_count())
        self._shards[sizing] = shards = Shards(Shards.paths_in(folder))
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
    Shards.write(folder, b"".join(images), list(images.values()))
