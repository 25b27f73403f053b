import torch
from torch import Tensor

from kdforge import Evaluator, Outputs, Targets


class OnEmbeddings(Evaluator):
    """Keeps both sides' embeddings, for metrics over the whole validation set. Gives none without a teacher."""

    def __init__(self) -> None:
        self._student: list[Tensor] = []
        self._teacher: list[Tensor] = []

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        if teacher.embedding is not None and student.embedding is not None:
            self._student.append(student.embedding)
            self._teacher.append(teacher.embedding)

    def compute(self) -> dict[str, float]:
        return self.measure(torch.cat(self._student), torch.cat(self._teacher)) if self._student else {}

    def measure(self, student: Tensor, teacher: Tensor) -> dict[str, float]:
        raise NotImplementedError
