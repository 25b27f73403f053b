"""Well-known data sets, read and downloaded by torchvision."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from torchvision import datasets

from kdforge import Reading, UserError, cache_folder
from kdforge_plugins.tables.rows import Row
from kdforge_plugins.vision.datasets.folder import Folder
from kdforge_plugins.vision.datasets.image_set import ImageDataset
from kdforge_plugins.vision.images.sources import Pixels


@dataclass(eq=False, kw_only=True)
class Published(ImageDataset):
    """These have no validation split: one is held out, unless `validation = "test"`."""

    reader: ClassVar[Any]
    subfolder: ClassVar[str]

    path: Annotated[Path | None, "where it is, or is downloaded to; unset: kdforge's cache"] = None

    @classmethod
    def fits(cls, path: Path) -> int:
        return 4 * (path.name == cls.subfolder and cls._is_at(path.parent) or cls._is_at(path))  # noqa: RUF021

    @classmethod
    def _is_at(cls, root: Path) -> bool:
        return any((root / cls.subfolder / name).exists() for name in ("raw", "meta", "batches.meta"))

    def rows(self) -> list[Row]:
        root = self.path or cache_folder() / "kdforge-downloads"
        root = root.parent if root.name == self.subfolder and not self._is_at(root) else root
        rows = []
        for split in ("train", "test"):
            try:
                # CIFAR's files are pickles. torchvision opens only those with the published checksums.
                with redirect_stdout(sys.stderr):
                    part = self.reader(root, train=split == "train", download=not self._is_at(root))
            except (OSError, EOFError, RuntimeError, AssertionError) as error:
                raise UserError(
                    f"can't read or download {self.reader.__name__} in {root}: {' '.join(str(error).split())} "
                    f"It should be the published files, unchanged, in {root / self.subfolder}.",
                    "path",
                ) from error
            self._names = [name.partition(" - ")[0] for name in part.classes]  # MNIST's read "0 - zero"
            for number, (image, label) in enumerate(zip(np.asarray(part.data), np.asarray(part.targets), strict=True)):
                rows.append(Row(Pixels(image, f"{split}-{number}"), self._names[label], split))
        return rows

    def declared_classes(self) -> list[str]:
        return self._names


class Cifar10(Published):
    """CIFAR-10 (Krizhevsky 2009)."""

    reader, subfolder = datasets.CIFAR10, datasets.CIFAR10.base_folder


class Cifar100(Published):
    """CIFAR-100 (Krizhevsky 2009)."""

    reader, subfolder = datasets.CIFAR100, datasets.CIFAR100.base_folder


class Mnist(Published):
    """MNIST (LeCun et al. 1998)."""

    reader, subfolder = datasets.MNIST, "MNIST"


class FashionMnist(Published):
    """Fashion-MNIST (Xiao et al. 2017)."""

    reader, subfolder = datasets.FashionMNIST, "FashionMNIST"


class ImageNet(Folder):
    """ImageNet-1k (Deng et al. 2009) in torchvision's layout. The official archives are unpacked on first use."""

    @classmethod
    def reading(cls, path: Path, options: Mapping[str, Any]) -> Reading:
        return Reading(4 * any((path / name).is_file() for name in ("meta.bin", "ILSVRC2012_devkit_t12.tar.gz")))

    def rows(self) -> list[Row]:
        for split in ("train", "val"):
            if not (self.path / split).is_dir():
                self.console.note(f"Unpacking ImageNet's {split} archive")
                try:
                    datasets.ImageNet(self.path, split)
                except RuntimeError as error:
                    raise UserError(f"has no {split} folder. {error}", "path") from error
        return super().rows()
