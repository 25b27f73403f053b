from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, declare
from kdforge_plugins.losses.numerics import both, without_autocast


@declare(weight=0.01, relational=True, capturable=True)
class Rsd(nn.Module):
    """Make each of the teacher's embedding dimensions correlate with one projected student dimension, and no other.

    The student's embedding goes through linear (twice as wide), batch norm, GELU and linear, to the teacher's width.
    Both sides are standardised over the batch, R = f_tᵀ f_s / B, and the loss is Σ (R_ii - 1)² + kappa · Σ_{i≠j} R_ij².
    "Redundancy suppression distillation", ICCV 2025.
    """

    def __init__(
        self, context: LossContext, *, kappa: Annotated[NonNegativeFloat, "weight of the other dimensions"] = 0.01
    ) -> None:
        super().__init__()
        self.kappa = kappa
        student_width, teacher_width = context.student.embedding.shape[1], context.teacher.embedding.shape[1]
        self.projection = nn.Sequential(
            nn.Linear(student_width, 2 * student_width, bias=False),
            nn.BatchNorm1d(2 * student_width),
            nn.GELU(),
            nn.Linear(2 * student_width, teacher_width, bias=False),
        )

    @without_autocast
    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        student_points, teacher_points = both(student.embedding, teacher.embedding)
        student_points, teacher_points = _standardised(self.projection(student_points)), _standardised(teacher_points)
        diagonal = (student_points * teacher_points).mean(0)
        everything = (student_points @ student_points.T * (teacher_points @ teacher_points.T)).sum() / len(
            student_points
        ) ** 2  # ‖R‖², from (B, B) matrices
        return (diagonal - 1).square().sum() + self.kappa * (everything - diagonal.square().sum())


def _standardised(rows: Tensor) -> Tensor:
    rows = rows - rows.mean(0)
    return rows * (rows.square().mean(0) + 1e-5).rsqrt()
