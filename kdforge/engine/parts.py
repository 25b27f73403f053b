"""What a recipe builds."""

from dataclasses import dataclass

from kdforge.api.data import Dataset
from kdforge.api.evaluator import EvaluatorContext
from kdforge.api.models import Model, Student
from kdforge.api.task import Task
from kdforge.data.loader import Loaders, first_sample
from kdforge.engine.cost import cost_of
from kdforge.runtime.console import Console
from kdforge.runtime.hardware import Hardware
from kdforge.teacher.outputs import FrozenTeacher


@dataclass(frozen=True)
class Parts:
    """The models are on the hardware's device."""

    task: Task
    data: Dataset
    student: Student
    teacher: FrozenTeacher
    hardware: Hardware
    loaders: Loaders
    console: Console

    def cost(self, model: Model) -> dict[str, float]:
        sample = first_sample(self.data.val, model.input_form, self.hardware.device)
        return cost_of(model, sample, self.task.predicts_from)

    def costs(self) -> dict[str, dict[str, float]]:
        return ({"teacher": self.teacher.cost} if self.teacher.cost else {}) | {"student": self.cost(self.student)}

    def evaluator_context(self) -> EvaluatorContext:
        return EvaluatorContext(self.costs, self.data.facts)
