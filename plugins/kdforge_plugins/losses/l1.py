import torch.nn.functional as F
from torch import Tensor

from kdforge import Outputs, Targets, UserError, declare
from kdforge_plugins.losses.numerics import both


@declare(needs_labels=True, capturable=True, samplewise=True)
def l1(student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
    """The mean absolute error between a dense prediction, (B, ...), and the truth."""
    if targets.truth is None:
        raise UserError("needs data with a dense truth, such as `photographs`.")
    return F.l1_loss(*both(student.prediction, targets.truth))


@declare(capturable=True, samplewise=True)
def l1_teacher(student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
    """The mean absolute error between the student's dense prediction, (B, ...), and the teacher's."""
    return F.l1_loss(*both(student.prediction, teacher.prediction))
