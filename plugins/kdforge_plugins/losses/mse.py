import torch
from torch import Tensor

from kdforge import Outputs, Targets, declare
from kdforge_plugins.losses.labels import values_of
from kdforge_plugins.losses.numerics import both, precise


@declare(needs_labels=True, capturable=True)
def mse(student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
    """Squared error against the numbers to predict, each in units of its column's deviation.

    The mean over the known numbers of ((z - y) / deviation)², for outputs z of (B, C). 0 for a batch with none.
    """
    logits = precise(student.logits)
    values = values_of(targets, logits)
    errors = (logits - values.nan_to_num()) / targets.extras.get("scale", 1)
    return torch.where(values.isnan(), 0, errors).square().sum() / (~values.isnan()).sum().clamp(min=1)


@declare(capturable=True, samplewise=True)
def mse_teacher(student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
    """Squared error against the teacher's numbers, each in units of its column's deviation.

    The mean of ((z_s - z_t) / deviation)², for outputs z of (B, C). With classes it is the same on the logits.
    """
    student_logits, teacher_logits = both(student.logits, teacher.logits)
    return ((student_logits - teacher_logits) / targets.extras.get("scale", 1)).square().mean()
