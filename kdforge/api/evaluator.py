"""What an evaluator gives the core."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from kdforge.api.data import Facts
from kdforge.api.outputs import Outputs, Targets


@dataclass(frozen=True)
class EvaluatorContext:
    """`costs()` measures "student" and "teacher": `parameters`, and one sample's `multiply_adds` and `latency_ms`.

    `facts` are the data set's.
    """

    costs: Callable[[], dict[str, dict[str, float]]]
    facts: Facts = field(default_factory=dict)


class Observer(ABC):
    """Sees every validation sample once and in order, whatever the processes.

    Without a teacher, every part of `teacher` is None.
    """

    @abstractmethod
    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None: ...


class Evaluator(Observer):
    """Built afresh for each evaluation, from its options and, if it takes one, an `EvaluatorContext`."""

    lower_is_better: ClassVar[tuple[str, ...]] = ()
    """The metrics that `train.select` minimises; it maximises the others."""

    final_only: ClassVar[bool] = False
    """Measure only the saved student, and not every epoch."""

    most_indexed = 0
    """If set, a run's last evaluation first shows `index` up to so many training samples, unaugmented."""

    def index(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        """As `update`, for training samples."""

    @abstractmethod
    def compute(self) -> dict[str, float]:
        """Metrics by name. "student.x" and "teacher.x" are shown side by side. Leave out what can't be measured."""
