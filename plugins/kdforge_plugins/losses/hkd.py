from typing import Annotated

from pydantic import PositiveFloat
from torch import Tensor

from kdforge import Outputs, Targets, declare
from kdforge_plugins.losses.labels import refuse_values
from kdforge_plugins.losses.numerics import both, kl_rows


@declare(weight=lambda options: 9 if options["standardize"] else 1, capturable=True, samplewise=True)
def hkd(
    student: Outputs,
    teacher: Outputs,
    targets: Targets,
    *,
    temperature: Annotated[PositiveFloat | None, "unset: 4, or 2 with `standardize`"] = None,
    standardize: Annotated[
        bool, "give each row of logits mean 0 and deviation 1; the default weight is then 9"
    ] = False,
    sharpen: Annotated[PositiveFloat, "multiplies the teacher's logits alone; above 1 it is surer of its choice"] = 1.0,
) -> Tensor:
    """Match the teacher's softened class probabilities.

    T² · mean over B of KL(softmax(sharpen · z_t / T) ‖ softmax(z_s / T)), for logits z of (B, C).
    Hinton et al. 2015, "Distilling the Knowledge in a Neural Network"; `standardize` is Sun et al. 2024.
    """
    refuse_values(targets)
    student_logits, teacher_logits = both(student.logits, teacher.logits)
    if standardize:
        student_logits, teacher_logits = _standardized(student_logits), _standardized(teacher_logits)
    temperature = temperature or (2.0 if standardize else 4.0)
    return temperature**2 * kl_rows(student_logits / temperature, teacher_logits * sharpen / temperature).mean()


def _standardized(logits: Tensor) -> Tensor:
    return (logits - logits.mean(1, keepdim=True)) / (logits.std(1, keepdim=True) + 1e-7)
