"""What splits of samples with classes share."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from kdforge import Split, Targets, digest


@dataclass(eq=False)
class ClassSplit(Split):
    """With no `augment`, every view is the evaluation view. `contents` is a hash of all the samples, in order.

    `keys` has each sample's own hash, as "S16". Views are drawn from it and stored under it, so they don't depend on
    what else the split holds. Without it they go by the row, as in runs from before format 4.

    `values`, (N, classes), are several labels or numbers. They are given as the `truth`, and `labels` then only tell
    which rows have any. `scales` is each column's deviation, which losses get as the extra target "scale".
    `pooled` marks the rows that came from a pool, and may belong to no class.
    """

    sources: Sequence[Any]
    labels: np.ndarray
    contents: str = ""
    augment: Any = None
    seed: int = 0
    class_weights: np.ndarray | None = None
    sampling_weights: np.ndarray | None = None
    keys: np.ndarray | None = field(default=None, kw_only=True)
    values: np.ndarray | None = field(default=None, kw_only=True)
    scales: np.ndarray | None = field(default=None, kw_only=True)
    pooled: np.ndarray | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self.labelled = self.labels >= 0

    def code_versions(self) -> object:
        """Of all the code that turns a sample into inputs."""
        raise NotImplementedError

    @cached_property
    def _settings(self) -> str:
        if not self.repeatable:  # so that what a probe stores of it is never found again
            return uuid.uuid4().hex
        return digest((self.augment, self.seed) if self.augment else None, self.code_versions())

    @cached_property
    def fingerprint(self) -> str:  # type: ignore[override]
        values = () if self.values is None else (self.values.tobytes(),)
        return digest(self.contents, self._settings, self.keys is None, self.labelled.tobytes(), *values)

    def cache_keys(self, view: int) -> tuple[str, np.ndarray]:
        return super().cache_keys(view) if self.keys is None else (self._settings, self.keys)

    def seed_of(self, row: int, view: int) -> str:
        return f"{self.seed}/{view}/{row if self.keys is None else self.keys[row : row + 1].tobytes().hex()}"

    def subset(self, rows: np.ndarray) -> Self:
        return replace(self.training_subset(rows), augment=None, class_weights=None, sampling_weights=None)

    def training_subset(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            sources=[self.sources[row] for row in rows],
            labels=self.labels[rows],
            contents=digest(self.contents, rows.tobytes()),
            keys=None if self.keys is None else self.keys[rows],
            pooled=None if self.pooled is None else self.pooled[rows],
            values=None if self.values is None else self.values[rows],
            sampling_weights=None if self.sampling_weights is None else self.sampling_weights[rows],
        )

    def with_pooled(self, sources: Sequence[Any], keys: bytes) -> Self:
        """With these unlabelled samples after its own. `keys` are their contents' hashes, end to end."""

        def longer(rows: np.ndarray | None, value: float) -> Any:
            return (
                None
                if rows is None
                else np.concatenate([rows, np.full((len(sources), *rows.shape[1:]), value, rows.dtype)])
            )

        return replace(
            self,
            sources=[*self.sources, *sources],
            labels=longer(self.labels, -1),
            contents=digest(self.contents, keys),
            keys=None if self.keys is None else np.append(self.keys, np.frombuffer(keys, "S16")),
            pooled=longer(np.zeros(len(self), bool), True),
            values=longer(self.values, 0),
            sampling_weights=longer(self.sampling_weights, 1),
        )

    def targets(self, rows: np.ndarray, view: int) -> Targets:
        if self.values is not None:
            return Targets(indices=torch.tensor(rows))
        labels = self.labels[rows]
        weights: Any = None if self.class_weights is None else torch.tensor(self.class_weights[labels])
        return Targets(labels=torch.tensor(labels), indices=torch.tensor(rows), weights=weights)

    def truth(self, rows: np.ndarray, view: int) -> Tensor | None:
        """NaN where a value is unknown."""
        if self.values is None:
            return None
        return torch.tensor(np.where(self.labelled[rows, None], self.values[rows], np.nan), dtype=torch.float32)

    def extra_targets(self, rows: np.ndarray, view: int) -> dict[str, Tensor]:
        return {} if self.scales is None else {"scale": torch.tensor(self.scales).repeat(len(rows), 1)}
