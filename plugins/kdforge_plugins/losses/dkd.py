from typing import Annotated

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from kdforge import Outputs, Targets, UserError, declare
from kdforge_plugins.losses.labels import labelled_mean, over_labels
from kdforge_plugins.losses.numerics import MASKED, both


@declare(needs_labels=True, capturable=True)
def dkd(
    student: Outputs,
    teacher: Outputs,
    targets: Targets,
    *,
    alpha: Annotated[NonNegativeFloat, "weight of the label's class against the rest"] = 1.0,
    beta: Annotated[NonNegativeFloat, "weight of the other classes among themselves"] = 8.0,
    temperature: PositiveFloat = 4.0,
) -> Tensor:
    """`hkd` split in two, so that the wrong classes count even where the teacher is sure.

    T² · mean[alpha · KL over (label, rest) + beta · KL over the other classes], on the labelled rows of logits (B, C).
    A mixed row counts each of its labels by its share. Zhao et al. 2022, "Decoupled Knowledge Distillation".
    """
    if student.logits.shape[1] <= 2:
        raise UserError("needs three classes or more: with two, there is only one other class. Use `hkd`.")
    student_logits, teacher_logits = (logits / temperature for logits in both(student.logits, teacher.logits))

    def by_row(labels: Tensor) -> Tensor:
        (student_split, student_others), (teacher_split, teacher_others) = (
            _decoupled(student_logits, labels),
            _decoupled(teacher_logits, labels),
        )
        split = (teacher_split.exp() * (teacher_split - student_split)).sum(1)
        return alpha * split + beta * (teacher_others.exp() * (teacher_others - student_others)).sum(1)

    return temperature**2 * labelled_mean(over_labels(targets, by_row), targets)


def _decoupled(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities of (label, rest), and of each class given that it is not the label."""
    others = logits.scatter(1, labels[:, None], MASKED)
    rest = others.logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, labels[:, None]), rest], 1).log_softmax(1), others - rest
