"""What the choice of models and settings goes by."""

import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdforge_plugins.classify.kinds import kind_in
from kdforge_plugins.classify.template import FEW_LABELS

_MEASURED_IMAGES = 32
_SKEW = 5  # the ratio of the largest class to the smallest at which sampling is evened out
_SMALL_SIDE = 96


@dataclass(frozen=True)
class Survey:
    """A typical training image's size, and the labelled samples in each class that has any.

    With another `kind` of label, all the labelled samples count as one class. `samples` includes the `pooled`.
    """

    width: int
    height: int
    samples: int
    counts: np.ndarray
    kind: str = "class"
    classes: int = 0
    pooled: int = 0

    @classmethod
    def of(cls, data: Any) -> Survey:
        train = data.train
        sizes = [train.sources[row].image().size for row in range(min(len(train), _MEASURED_IMAGES))]
        width, height = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
        counts = np.bincount(train.labels[train.labelled], minlength=1)
        samples = len(train) + data.pool_size
        return cls(width, height, samples, counts[counts > 0], kind_in(data.facts), len(data.classes), data.pool_size)

    @property
    def small(self) -> bool:
        return min(self.width, self.height) <= _SMALL_SIDE

    @property
    def labelled(self) -> int:
        return int(self.counts.sum())

    @property
    def is_mostly_unlabelled(self) -> bool:
        return self.labelled < (self.samples - self.pooled) / 2

    @property
    def is_scarce(self) -> bool:
        """Whether the classes have so few labels that the teacher gains from the other samples."""
        return self.kind == "class" and self.is_mostly_unlabelled and self.labelled < FEW_LABELS * self.classes

    @property
    def is_skewed(self) -> bool:
        return bool(self.labelled and not self.is_scarce and self.counts.max() >= _SKEW * self.counts.min())

    @property
    def batch_size(self) -> int:
        return 64 if self.samples >= 256 else 32

    def side(self, most: int) -> int:
        """The largest that a student gains from. Small images are enlarged."""
        return 128 if self.small else min(most, 32 * -(-min(self.width, self.height) // 32))
