import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from kdforge import Outputs, Targets, declare
from kdforge_plugins.losses.labels import labelled_mean, values_of
from kdforge_plugins.losses.numerics import both, precise


@declare(needs_labels=True, capturable=True)
def bce(student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
    """Binary cross-entropy with several labels.

    Summed over the labels of logits (B, C), and averaged over the labelled rows. 0 for a batch with none.
    """
    logits = precise(student.logits)
    terms = F.binary_cross_entropy_with_logits(logits, values_of(targets, logits).nan_to_num(), reduction="none")
    return labelled_mean(terms.sum(1), targets)


@declare(capturable=True, samplewise=True)
def bce_teacher(student: Outputs, teacher: Outputs, targets: Targets, *, temperature: PositiveFloat = 2.0) -> Tensor:
    """Match the teacher's softened probability of each of several labels.

    T² · mean over B of Σ_c KL(Bernoulli(sigmoid(z_t / T)) ‖ Bernoulli(sigmoid(z_s / T))), for logits z of (B, C).
    It is `hkd` on each label's yes and no.
    """
    student_logits, teacher_logits = (logits / temperature for logits in both(student.logits, teacher.logits))
    cross, own = (
        F.binary_cross_entropy_with_logits(logits, teacher_logits.sigmoid(), reduction="none")
        for logits in (student_logits, teacher_logits)
    )
    return temperature**2 * (cross - own).sum(1).mean()
