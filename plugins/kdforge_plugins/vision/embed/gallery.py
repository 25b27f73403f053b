"""Images for an encoder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kdforge import Console
from kdforge_plugins.embed.dataset import Embeddable, Listed, PlaceSpec
from kdforge_plugins.vision.datasets.folder import Folder
from kdforge_plugins.vision.datasets.image_set import ImageDataset
from kdforge_plugins.vision.datasets.table import Table
from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.split import ImageSplit

_UNCHANGED = Augment(crop="none", flip=False)


@dataclass(eq=False)
class GallerySplit(Listed, ImageSplit):
    form_type = ImageSplit.form_type | PlaceSpec

    def prepare(self, rows: np.ndarray, spec: Any, cache: Path, console: Console, writes: bool) -> None:
        if spec != PlaceSpec():
            super().prepare(rows, spec, cache, console, writes)

    def for_device(self, rows: np.ndarray, view: int, specs: Sequence[Any]) -> list[Any]:
        return self.inputs(rows, view, specs) if PlaceSpec() in specs else super().for_device(rows, view, specs)

    def on_device(self, loaded: list[Any], specs: Sequence[Any]) -> list[Any]:
        return loaded if PlaceSpec() in specs else super().on_device(loaded, specs)


@dataclass(eq=False, kw_only=True)
class _Embeddable(Embeddable, ImageDataset):
    task = "image_embedding"

    def name_of(self, source: Any) -> str:
        """Its path below the data's folder, or for one that lies apart, below theirs together."""
        common = os.path.commonpath([self._root, source.name])
        return Path(source.name).relative_to(common).as_posix()

    def new_split(self, sources: list[Any], labels: np.ndarray, contents: str, training: bool) -> ImageSplit:
        augment = self.augment if training and self.augment != _UNCHANGED else None
        return GallerySplit(sources, labels, contents, augment, self.seed, stored=self._stored)


@dataclass(eq=False, kw_only=True)
class Gallery(_Embeddable, Folder):
    """Images to embed, laid out as for `folder`. Their classes, if they have any, only score the models."""


@dataclass(eq=False, kw_only=True)
class GalleryTable(_Embeddable, Table):
    """Images to embed, listed as for `table`. Their classes, if they have any, only score the models."""
