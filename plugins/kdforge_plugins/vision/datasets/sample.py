from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from kdforge_plugins.tables.rows import Row
from kdforge_plugins.vision.datasets.image_set import ImageDataset
from kdforge_plugins.vision.images.sources import Pixels

_FILE = Path(__file__).parent / "fashion_mnist" / "sample.npz"


@dataclass(eq=False, kw_only=True)
class Sample(ImageDataset):
    """A part of Fashion-MNIST that comes with kdforge: 4,000 training images, few labelled, and 1,500 for validation.

    Xiao, Rasul and Vollgraf 2017, © Zalando SE, under the MIT licence. The validation images are from its test set.
    """

    labelled: Annotated[int, Field(ge=0, le=4000), "training images that keep their label, evenly by class"] = 200
    near_copies: Annotated[bool, "its images that look alike are different ones"] = False

    def rows(self) -> list[Row]:
        with np.load(_FILE) as arrays:
            self._names = arrays["classes"].tolist()
            return [
                Row(
                    Pixels(image, f"{split}-{n}"),
                    self._names[label] if split == "val" or n < self.labelled else None,
                    split,
                )
                for split in ("train", "val")
                for n, (image, label) in enumerate(
                    zip(arrays[f"{split}_images"], arrays[f"{split}_labels"], strict=True)
                )
            ]

    def declared_classes(self) -> list[str]:
        return self._names
