"""Features that are sequences: tokens, or the frames of a clip."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kdforge import Outputs, UserError
from kdforge_plugins.losses.maps import Pair
from kdforge_plugins.losses.numerics import both


def sequences_of(student: Outputs, teacher: Outputs, pair: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """Both sides' (B, positions, width), and (B, positions) for where there is no padding."""
    student_sequence, teacher_sequence = both(student.features[pair.student], teacher.features[pair.teacher])
    if (
        student_sequence.ndim != 3
        or teacher_sequence.ndim != 3
        or student_sequence.shape[1] != teacher_sequence.shape[1]
        or student_sequence.shape[1] < 2
    ):
        shapes = f"{tuple(student_sequence.shape[1:])} and {tuple(teacher_sequence.shape[1:])}"
        raise UserError(
            f"needs (positions, width) with the same two or more positions on both sides, not {shapes}.", "features"
        )
    return (
        student_sequence,
        teacher_sequence,
        student_sequence.new_ones(student_sequence.shape[:2], dtype=torch.bool)
        if student.mask is None
        else student.mask,
    )


def cosines(sequences: Tensor) -> Tensor:
    """(B, positions, positions)."""
    directions = F.normalize(sequences, dim=2)
    return directions @ directions.mT


def mean_over(values: Tensor, real: Tensor) -> Tensor:
    return torch.where(real, values, 0).sum() / real.sum().clamp(min=1)
