import torch
from torch import Tensor

from kdforge import Outputs, Targets, declare
from kdforge_plugins.losses.maps import Features, pairs
from kdforge_plugins.losses.numerics import without_autocast
from kdforge_plugins.losses.sequences import cosines, mean_over, sequences_of


@declare(capturable=True)
@without_autocast
def temporal_relation(
    student: Outputs, teacher: Outputs, targets: Targets, *, features: Features = pairs("frames")
) -> Tensor:
    """Match which moments of a sequence are alike.

    For features of (B, time, D), of any two widths: per sample, the (time, time) matrix of cosines; the mean
    squared error, without any padding. It takes the frames of clips, or a layer of two text models.
    """
    errors = []
    for pair in features:
        student_sequence, teacher_sequence, real = sequences_of(student, teacher, pair)
        errors.append(
            pair.weight
            * mean_over(
                (cosines(student_sequence) - cosines(teacher_sequence)).square(), real[:, None] & real[..., None]
            )
        )
    return torch.stack(errors).sum()
