import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, declare


def logit_mse(student: Outputs, teacher: Outputs, targets: Targets, *, scale: float = 1.0) -> Tensor:
    """Mean squared error between logits."""
    return scale * (student.logits - teacher.logits.detach()).square().mean()


@declare(weight=5)
class ProjectedCosine(nn.Module):
    """One minus the cosine between the teacher's embedding and a learned projection of the student's."""

    def __init__(self, context: LossContext, *, hidden: PositiveInt = 256) -> None:
        super().__init__()
        student_width, teacher_width = context.student.embedding.shape[1], context.teacher.embedding.shape[1]
        self.projection = nn.Sequential(nn.Linear(student_width, hidden), nn.GELU(), nn.Linear(hidden, teacher_width))

    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        return 1 - F.cosine_similarity(self.projection(student.embedding), teacher.embedding.detach()).mean()
