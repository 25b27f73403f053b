"""Squares cut from photographs once and kept, since decoding a photograph costs far more than a step on a tile."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from kdforge import Console, Split, Targets, UserError, digest
from kdforge_plugins.vision.images import decode
from kdforge_plugins.vision.images.sources import Source
from kdforge_plugins.vision.images.threads import mapped
from kdforge_plugins.vision.super_resolution.pixels import EnlargerSpec, as_floats, shrunk

VERSION = 1  # of stored outputs: raise it whenever the same picture would give other tiles
_MOST_BYTES = 8_000_000_000


def decoded(source: Source) -> Image.Image:
    with source.with_filename():
        return source.image()


def cut(sources: Sequence[Source], count: int, side: int, seed: int | None, console: Console) -> np.ndarray:
    """(count, side, side, 3), from each picture in turn: from random places, or with no seed from the middle."""
    if (size := 3 * count * side**2) > _MOST_BYTES:
        advice = "Lower `val_size` or `holdout`, or set `limit`." if seed is None else "Lower `tiles` or `patch`."
        raise UserError(f"the tiles would take {size / 1e9:.0f} GB, and the limit is 8. {advice}")
    tiles, used = np.empty((count, side, side, 3), np.uint8), list(sources[:count])
    with console.progress("Cutting tiles", len(used), "pictures") as meter:

        def cut_from(number: int, source: Source) -> None:
            picture, draw = decoded(source), random.Random(f"{seed}/{number}")
            for row in range(number, count, len(used)):
                rooms = (length - side for length in picture.size)
                left, top = (room // 2 if seed is None else draw.randint(0, room) for room in rooms)
                tiles[row] = np.asarray(picture.crop((left, top, left + side, top + side)))
            meter.advance(1)

        mapped(cut_from, range(len(used)), used)
    return tiles


@dataclass(eq=False)
class Tiles(Split):
    """With `crop`, a view is a random part of a tile, turned and mirrored. `contents` is a hash of the pictures."""

    form_type = EnlargerSpec

    sources: Sequence[Source]
    contents: str
    tiles: np.ndarray
    scale: int
    crop: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.labelled = np.ones(len(self.tiles), bool)
        code = VERSION, decode.VERSION, self.sources[0].bits if self.sources else 0
        settings = self.tiles.shape, self.scale, self.crop, self.seed
        self.fingerprint = digest(self.contents, settings, version("pillow"), code)

    def subset(self, rows: np.ndarray) -> Tiles:
        sources = [self.sources[row % len(self.sources)] for row in rows]
        return replace(self, sources=sources, contents=digest(self.contents, rows.tobytes()), tiles=self.tiles[rows])

    training_subset = subset

    def _sharp(self, row: int, view: int) -> np.ndarray:
        if not self.crop:
            return self.tiles[row]
        draw = random.Random(f"{self.seed}/{view}/{row}")
        top, left = (draw.randint(0, self.tiles.shape[1] - self.crop) for _ in range(2))
        turned = np.rot90(self.tiles[row, top : top + self.crop, left : left + self.crop], draw.randrange(4))
        return turned[::-1] if draw.random() < 0.5 else turned

    def _batch(self, rows: np.ndarray, view: int, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack([change(self._sharp(row, view)) for row in rows.tolist()]))

    def inputs(self, rows: np.ndarray, view: int, specs: Sequence[EnlargerSpec]) -> list[Tensor]:
        return [self._batch(rows, view, lambda sharp: shrunk(sharp, self.scale))] * len(specs)

    def truth(self, rows: np.ndarray, view: int) -> Tensor:
        return as_floats(self._batch(rows, view, np.asarray))

    def targets(self, rows: np.ndarray, view: int) -> Targets:
        return Targets(indices=torch.tensor(rows))
