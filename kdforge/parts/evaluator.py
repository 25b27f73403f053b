"""What an evaluator gives the core."""

from abc import ABC, abstractmethod
from typing import ClassVar

from kdforge.parts.outputs import Outputs, Targets


class Evaluator(ABC):
    """Built afresh from its options for each evaluation. It sees every sample once, whatever the processes.

    Without a teacher, every part of `teacher` is None.
    """

    lower_is_better: ClassVar[tuple[str, ...]] = ()
    """The metrics that `train.select` minimises; it maximises the others."""

    @abstractmethod
    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None: ...

    @abstractmethod
    def compute(self) -> dict[str, float]:
        """Metrics by name. "student.x" and "teacher.x" are shown side by side. Leave out what can't be measured."""
