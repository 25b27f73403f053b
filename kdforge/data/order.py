"""Which rows make each batch: a pure function of the seed and the epoch, never of the hardware."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Order:
    """Every batch is full, so no loss ever sees a ragged one: the last is topped up from the epoch's first."""

    rows: np.ndarray
    batch_size: int
    seed: int
    weights: np.ndarray | None = None

    @property
    def size(self) -> int:
        return min(self.batch_size, len(self.rows))

    @property
    def steps(self) -> int:
        return math.ceil(len(self.rows) / self.size)

    def batches(self, epoch: int) -> np.ndarray:
        """(steps, size) rows."""
        random = np.random.default_rng([self.seed, epoch])
        if self.weights is None:
            drawn = random.permutation(self.rows)
        else:
            # Evenly spaced draws along the odds repeat a row only as often as its weight demands.
            shuffled = random.permutation(self.rows)
            odds = np.cumsum(self.weights[shuffled])
            points = (np.arange(len(shuffled)) + random.random()) / len(shuffled) * odds[-1]
            drawn = random.permutation(shuffled[np.searchsorted(odds, points).clip(max=len(odds) - 1)])
        return np.resize(drawn, (self.steps, self.size))


def view_of(epoch: int, views: int | None) -> int:
    return epoch % views if views else epoch


def in_chunks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
