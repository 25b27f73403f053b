from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from PIL import Image
from pydantic import Field

from kdforge import UserError, digest
from kdforge_plugins.tables.archives import unpacked
from kdforge_plugins.tables.rows import Row, some
from kdforge_plugins.vision.datasets.files import images_under
from kdforge_plugins.vision.datasets.folder import InFolders
from kdforge_plugins.vision.datasets.pictured import Pictured
from kdforge_plugins.vision.images import decode
from kdforge_plugins.vision.images.sources import File
from kdforge_plugins.vision.super_resolution.tiles import Tiles, cut


@dataclass(eq=False, kw_only=True)
class Photographs(InFolders, Pictured):
    """Any folder of photographs, as pairs of a sharp tile and its bicubic reduction. Other files are ignored.

    Whole pictures are held out, unless the folder has `train` and `val` folders. Each is scored on its middle.
    """

    task, noun = "super_resolution", "pictures"

    scale: Annotated[int, Field(ge=2, le=8), "how many times larger each side becomes"] = 2
    patch: Annotated[int, Field(ge=8, le=512), "the side of a training input, in pixels"] = 24
    tiles: Annotated[int, Field(ge=2), "training samples, shared evenly among the pictures"] = 8192
    val_size: Annotated[int, Field(ge=32), "the side that is scored, or the smallest validation picture's"] = 256

    @classmethod
    def fits(cls, path: Path) -> float:
        return 0.5 * unpacked(path).is_dir()

    @property
    def _tile_side(self) -> int:
        return self.patch * self.scale * 3 // 2

    def rows(self) -> list[Row]:
        self.facts = {"scale": self.scale}
        rows = [Row(row.source, None, row.split) for row in self.rows_in_folders(images_under, File, level=1)]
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
            count = self.tiles if self.context.scored_classes is None else 0
            tiles = cut(sources, count, self._tile_side, self.seed, self.console)
            return Tiles(sources, contents, tiles, self.scale, self.patch * self.scale, self.seed)
        side = min(self.val_size, *(self._sides[source.name] for source in sources))
        return Tiles(
            sources, contents, cut(sources, len(rows), side - side % self.scale, None, self.console), self.scale
        )

    def summary(self) -> str:
        side = self.val.tiles.shape[1]
        return (
            f"{self.tiles:,} tiles of {min(self.tiles, len(self.train.sources)):,} training pictures, "
            f"and the middle {side} x {side} pixels of {len(self.val):,} for validation"
        )


def _shorter_side(path: str) -> int | None:
    """From the header. None for a damaged file, which the scan names."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), decode.opened(path) as image:
        return min(image.size)
    return None
