"""What a teacher gives the core, and what it may use while it fits itself to the data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge.api.data import Dataset, Facts, Split
from kdforge.api.models import Model, Student
from kdforge.api.outputs import Outputs
from kdforge.runtime.console import Console


class Adaptation(ABC):
    """`trial` is true under `kdforge check`: use few samples then, since nothing is stored and nothing is trained."""

    data: Dataset
    console: Console
    device: torch.device
    trial: bool

    @abstractmethod
    def outputs(self, model: Model, split: Split, rows: np.ndarray, key: str) -> Tensor:
        """One output of one of the teacher's models for view 0 of some rows, on the CPU, by way of the store."""

    @abstractmethod
    def remembered(self, compute: Callable[[], dict[str, Tensor]], *inputs: Any) -> dict[str, Tensor]:
        """Tensors computed by one process, and kept for later runs.

        `inputs` are all that they depend on: tensors, plain values, and functions, which stand for their file's text.
        """

    @abstractmethod
    def train(self, model: Student, split: Split, **settings: Any) -> None:
        """Train one of the teacher's models on the labels, with these `[train]` keys. Later runs reuse the result."""


class Teacher:
    """Frozen `models`, whose outputs are stored, and a cheap step from those to the teacher's own outputs."""

    own_classes: Sequence[str] = ()
    """The classes of its logits, which the student learns when the data has no labels."""

    own_facts: Facts = MappingProxyType({})
    """What a student must know of it, such as an output's width. They join the data set's `facts`."""

    def __init__(self, *models: Model) -> None:
        self.models = list(models)

    def fit(self, adaptation: Adaptation) -> None:
        """Fit the teacher to the data. Called once, after the dry run and before the student trains."""

    def unaware_of(self, rows: np.ndarray, adaptation: Adaptation) -> Teacher:
        """The fitted teacher as it would be without these training rows' labels, where that is cheap to find.

        The audition scores it on them. It must have the same `models`.
        """
        return self

    def output(self, key: str, sources: Sequence[Outputs]) -> Tensor | None:
        """One part of the teacher's outputs, from those of its models. Must have its final shape before `fit`."""
        return sources[0].get(key)

    def why_missing(self, key: str) -> str:
        """A sentence on why `output` gives None for this key, and what to do about it."""
        return self.models[0].why_missing(key)

    def parameter_count(self) -> int:
        """As it would be deployed for the data."""
        return sum(model.parameter_count() for model in self.models)

    def licence(self) -> str:
        """Empty unless that of each of its models is known."""
        licences = dict.fromkeys(model.licence() for model in self.models)
        return ", ".join(licences) if all(licences) else ""

    def describe(self) -> dict[str, str]:
        return self.models[0].describe() | {"parameters": f"{self.parameter_count() / 1e6:.2f} M"}
