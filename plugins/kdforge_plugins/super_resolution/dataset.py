import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from kdforge import Console, Split, Targets, UserError, digest
from kdforge_plugins.datasets.base import RowDataset
from kdforge_plugins.datasets.files import images_under
from kdforge_plugins.datasets.folder import rows_in_folders
from kdforge_plugins.datasets.rows import Row, some
from kdforge_plugins.images import decode
from kdforge_plugins.images.sources import File, Source
from kdforge_plugins.images.split import mapped
from kdforge_plugins.super_resolution import pixels
from kdforge_plugins.super_resolution.pixels import SmallForm, as_floats, shrunk

_MOST_BYTES = 8_000_000_000


def decoded(source: Source) -> Image.Image:
    try:
        return source.image()
    except decode.BadImage as error:
        raise UserError(f"{source.name}: {error}.") from error


@dataclass(eq=False)
class Tiles(Split):
    """Squares of `side` pixels, cut once and kept, since decoding a photograph costs far more than a step on a tile.

    With `crop`, there are `count` of them, from random places, and a view is a random part of one, turned and
    mirrored. Without it there is one from the middle of each picture.
    """

    sources: Sequence[Source]
    contents: str
    count: int
    side: int
    scale: int
    console: Console
    crop: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.labelled = np.ones(self.count, bool)
        code = [Path(str(file)).read_bytes() for file in (__file__, pixels.__file__, decode.__file__)]
        settings = self.count, self.side, self.scale, self.crop, self.seed
        self.fingerprint = digest(self.contents, settings, version("pillow"), *code)
        if (size := 3 * self.count * self.side**2) > _MOST_BYTES:
            advice = "Lower `tiles` or `patch`." if self.crop else "Lower `val_size` or `holdout`, or set `limit`."
            raise UserError(f"the tiles would take {size / 1e9:.0f} GB, and the limit is 8. {advice}")

    @cached_property
    def _tiles(self) -> np.ndarray:
        tiles = np.empty((self.count, self.side, self.side, 3), np.uint8)
        numbers = list(range(min(len(self.sources), self.count)))
        with self.console.progress("Cutting tiles", len(numbers), "pictures") as meter:

            def cut(number: int, source: Source) -> None:
                picture, draw = decoded(source), random.Random(f"{self.seed}/{number}")
                for row in range(number, self.count, len(self.sources)):
                    rooms = (length - self.side for length in picture.size)
                    left, top = (draw.randint(0, room) if self.crop else room // 2 for room in rooms)
                    tiles[row] = picture.crop((left, top, left + self.side, top + self.side))
                meter.advance(1)

            list(mapped(cut, numbers, list(self.sources), threaded=True))
        return tiles

    def _sharp(self, row: int, view: int) -> np.ndarray:
        if not self.crop:
            return self._tiles[row]
        draw = random.Random(f"{self.seed}/{view}/{row}")
        top, left = (draw.randint(0, self.side - self.crop) for _ in range(2))
        turned = np.rot90(self._tiles[row, top : top + self.crop, left : left + self.crop], draw.randrange(4))
        return turned[::-1] if draw.random() < 0.5 else turned

    def _batch(self, rows: np.ndarray, view: int, change: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack([change(self._sharp(row, view)) for row in rows.tolist()]))

    def inputs(self, rows: np.ndarray, view: int, forms: Sequence[SmallForm]) -> list[Tensor]:
        return [self._batch(rows, view, lambda sharp: shrunk(sharp, self.scale))] * len(forms)

    def truth(self, rows: np.ndarray, view: int) -> Tensor:
        return as_floats(self._batch(rows, view, np.asarray))

    def targets(self, rows: np.ndarray, view: int) -> Targets:
        return Targets(indices=torch.tensor(rows))


@dataclass(eq=False, kw_only=True)
class Photographs(RowDataset):
    """Any folder of photographs, as pairs of a sharp tile and its bicubic reduction. Other files are ignored.

    Whole pictures are held out, unless the folder has `train` and `val` folders. Each is scored on its middle.
    """

    task, noun = "super_resolution", "pictures"

    path: Annotated[Path, "the folder"]
    scale: Annotated[int, Field(ge=2, le=8), "how many times larger each side becomes"] = 2
    patch: Annotated[int, Field(ge=8, le=512), "the side of a training input, in pixels"] = 24
    tiles: Annotated[int, Field(ge=2), "training samples, shared evenly among the pictures"] = 8192
    val_size: Annotated[int, Field(ge=32), "the side that is scored; the smallest validation picture's, if less"] = 256

    @classmethod
    def fits(cls, path: Path) -> float:
        return 0.5 * path.is_dir()

    @property
    def _tile_side(self) -> int:
        return self.patch * self.scale * 3 // 2

    def rows(self) -> list[Row]:
        self.facts = {"scale": self.scale}
        rows = [Row(row.source, None, row.split) for row in rows_in_folders(self.path, images_under, File, self)]
        least = max(self._tile_side, 2 * self.scale + 16)  # SSIM needs a window inside the border
        self._sides = {row.source.name: _shorter_side(row.source.name) or least for row in rows}
        small = [name for name, side in self._sides.items() if side < least]
        if len(small) == len(rows):
            raise UserError(f"no picture has the {least} pixels a side that a tile needs. Lower this.", "patch")
        if small:
            self.console.note(f"Leaving out the pictures under {least} pixels a side: {some(small, 3)}.")
        return [row for row in rows if self._sides[row.source.name] >= least]

    def split_of(self, rows: list[Row], training: bool) -> Tiles:
        sources, contents = [row.source for row in rows], digest(b"".join(row.content for row in rows))
        if training:
            crop = self.patch * self.scale
            return Tiles(sources, contents, self.tiles, self._tile_side, self.scale, self.console, crop, self.seed)
        side = min(self.val_size, *(self._sides[source.name] for source in sources))
        return Tiles(sources, contents, len(rows), side - side % self.scale, self.scale, self.console)

    def summary(self) -> str:
        return (
            f"{self.tiles:,} tiles of {min(self.tiles, len(self.train.sources)):,} training pictures, "
            f"and the middle {self.val.side} x {self.val.side} pixels of {len(self.val):,} for validation"
        )


def _shorter_side(path: str) -> int | None:
    """From the header. None for a damaged file, which the scan names."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=decode.FORMATS) as image:
        return min(image.size)
    return None
