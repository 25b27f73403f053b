"""Which rows make each batch: a pure function of the seed and the epoch, never of the hardware."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Order:
    """Every batch is full, so no loss ever sees a ragged one: the last is topped up from the epoch's first.

    Where fewer than `labelled_share` of the rows are labelled, those repeat, and an epoch leaves out some others.
    """

    rows: np.ndarray
    batch_size: int
    seed: int
    weights: np.ndarray | None = None
    labelled: np.ndarray | None = None
    labelled_share: float = 0.0

    @property
    def size(self) -> int:
        return min(self.batch_size, len(self.rows))

    @property
    def steps(self) -> int:
        return math.ceil(len(self.rows) / max(self.size, 1))

    def batches(self, epoch: int) -> np.ndarray:
        """(steps, size) rows."""
        random = np.random.default_rng([self.seed, epoch])
        has_label = np.zeros(len(self.rows), bool) if self.labelled is None else self.labelled[self.rows]
        quota = min(round(self.labelled_share * self.size), has_label.sum(), self.size - 1)
        if quota <= has_label.mean() * self.size:
            return np.resize(self._drawn(self.rows, random), (self.steps, self.size))
        rounds = math.ceil(self.steps / (has_label.sum() // quota))
        # No batch takes from two rounds, or it could hold a sample twice.
        labelled = [
            self._drawn(self.rows[has_label], random)[: has_label.sum() // quota * quota] for _ in range(rounds)
        ]
        others = np.resize(self._drawn(self.rows[~has_label], random), (self.steps, self.size - quota))
        return random.permuted(np.hstack([np.resize(labelled, (self.steps, quota)), others]), axis=1)

    def _drawn(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        shuffled = random.permutation(rows)
        if self.weights is None:
            return shuffled
        # Evenly spaced draws along the odds repeat a row only as often as its weight demands.
        odds = np.cumsum(self.weights[shuffled])
        points = (np.arange(len(shuffled)) + random.random()) / len(shuffled) * odds[-1]
        return random.permutation(shuffled[np.searchsorted(odds, points).clip(max=len(odds) - 1)])


def view_of(epoch: int, views: int | None) -> int:
    return epoch % views if views else epoch


def in_chunks(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
