"""Splits of samples in memory. Random ones are read once for a batch, and every model is shown that reading."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_collate

from kdforge_plugins.memory.samples import Samples
from kdforge_plugins.tables.split import ClassSplit
from kdforge_plugins.text.split import TextSplit
from kdforge_plugins.vision.images.sizing import Sizing
from kdforge_plugins.vision.images.sources import Source
from kdforge_plugins.vision.images.split import ImageSplit, Pictures

VERSION = 1  # of stored outputs: raise it whenever the same sample would give other tensors


class Sample(Source):
    """One of some `Samples`."""

    def __init__(self, samples: Samples, index: int, name: str) -> None:
        self.samples, self.index, self.name = samples, index, name

    def read(self, seed: str | None = None) -> Any:
        return self.samples.read(self.index, seed)

    def image(self, least_side: float = float("inf")) -> Image.Image:
        return self.read()

    def checked_hash(self) -> bytes:
        return self.samples.hashes[self.index]

    @property
    def parts(self) -> tuple[str, ...]:
        return self.read()

    @property
    def shown(self) -> str:
        return " | ".join(self.parts)


class Encoded(Source):
    """An image file's bytes."""

    def __init__(self, encoded: bytes, content: bytes, name: str) -> None:
        self._encoded, self._stamp, self.name = encoded, content.hex(), name

    def stamp(self) -> str:
        return self._stamp

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        yield io.BytesIO(self._encoded)


@dataclass(eq=False)
class TensorSplit(ClassSplit):
    """Every model gets the tensors as they are."""

    def code_versions(self) -> object:
        return VERSION

    def inputs(self, rows: np.ndarray, view: int, specs: Sequence[Any]) -> list[Any]:
        seeds = (None if self.repeatable else self.seed_of(row, view) for row in rows.tolist())
        batch = default_collate([self.sources[row].read(seed) for row, seed in zip(rows.tolist(), seeds, strict=True)])
        return [batch, *(tree_map_only(Tensor, torch.clone, batch) for _ in specs[1:])]  # a model may write on its own


class RandomTensors(TensorSplit):
    repeatable = False


class RandomTexts(TextSplit):
    repeatable = False

    def _parts_of(self, row: int, view: int) -> Sequence[str]:
        return self.sources[row].read(self.seed_of(row, view))  # type: ignore[attr-defined]


class RandomImages(ImageSplit):
    repeatable = False

    def expect_again(self, spec: Any, views: Sequence[int]) -> None:
        """A view that was kept would no longer be the teacher's."""

    def _pictures(self, rows: list[int], number: int, sizings: list[Sizing]) -> Pictures:
        images = [self.sources[row].read(self.seed_of(row, number)) for row in rows]  # type: ignore[attr-defined]
        return [list(map(sizing, images)) for sizing in sizings]
