"""What every data set of images with classes shares."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import NonNegativeFloat

from kdforge import UserError
from kdforge_plugins.tables.labelled import ClassDataset
from kdforge_plugins.tables.rows import Row
from kdforge_plugins.tables.valued import ValuedDataset
from kdforge_plugins.vision.datasets.files import images_under
from kdforge_plugins.vision.datasets.pictured import Pictured
from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.sources import File, Pixels
from kdforge_plugins.vision.images.split import ImageSplit
from kdforge_plugins.vision.images.store import PixelStore


@dataclass(eq=False, kw_only=True)
class ImageDataset(Pictured, ClassDataset):
    task, noun = "classification", "images"

    unlabelled: Annotated[Path | None, "a folder of more training images, without labels"] = None
    cache_gb: Annotated[NonNegativeFloat, "most decoded pixels that a run keeps on disk; 0: none"] = 20.0
    augment: Augment = Augment()

    @cached_property
    def _stored(self) -> PixelStore:
        return PixelStore(str(getattr(self, "path", None) or type(self).__name__), self.cache_gb)

    def prepare(self, rows: list[Row]) -> None:
        super().prepare(rows)
        for row in rows:
            if not isinstance(row.source, Pixels):  # which need no decoding
                row.source.content = row.content

    def new_split(self, sources: list[Any], labels: np.ndarray, contents: str, training: bool) -> ImageSplit:
        return ImageSplit(sources, labels, contents, self.augment if training else None, self.seed, stored=self._stored)

    def extra_rows(self, listed: list[Row]) -> list[Row]:
        paths = [path for _, path in images_under(self.unlabelled)] if self.unlabelled else []
        if self.unlabelled and not paths:
            raise UserError(f"{self.unlabelled} holds no images.", "unlabelled")
        known = {row.source.name for row in listed}
        return [Row(File(path)) for path in paths if path not in known]


@dataclass(eq=False, kw_only=True)
class ValuedImages(ValuedDataset, ImageDataset):
    other_tasks = {"several": "multilabel", "numbers": "regression"}  # noqa: RUF012
