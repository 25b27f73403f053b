from typing import Annotated

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from kdforge import Outputs, Targets, declare
from kdforge_plugins.losses.numerics import both


@declare(weight=2, relational=lambda options: options["gamma"] > 0, capturable=True)
def dist(
    student: Outputs,
    teacher: Outputs,
    targets: Targets,
    *,
    beta: Annotated[NonNegativeFloat, "weight of the correlation over classes, within a sample"] = 1.0,
    gamma: Annotated[NonNegativeFloat, "weight of the correlation over samples, within a class"] = 1.0,
    temperature: PositiveFloat = 4.0,
) -> Tensor:
    """Make the probabilities correlate with the teacher's, instead of equal them.

    T² · [beta · (1 - mean Pearson of p_s and p_t by row) + gamma · (1 - the same by column)], for p = softmax(z / T)
    of (B, C). Huang et al. 2022, "Knowledge Distillation from A Stronger Teacher".
    """
    student_odds, teacher_odds = ((logits / temperature).softmax(1) for logits in both(student.logits, teacher.logits))
    return temperature**2 * (
        beta * (1 - _pearson(student_odds, teacher_odds, 1)) + gamma * (1 - _pearson(student_odds, teacher_odds, 0))
    )


def _pearson(first: Tensor, second: Tensor, dim: int) -> Tensor:
    first, second = first - first.mean(dim, keepdim=True), second - second.mean(dim, keepdim=True)
    # The sums are written out: `norm` is several times slower down the columns.
    lengths = (first.square().sum(dim) * second.square().sum(dim)).clamp(min=1e-36).sqrt()
    return ((first * second).sum(dim) / (lengths + 1e-8)).mean()
