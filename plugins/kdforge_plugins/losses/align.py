from collections.abc import Iterator, Sequence

import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, UserError, declare
from kdforge_plugins.losses.numerics import both

TARGET = "extras.target"
"""The teacher's embedding in the student's space, where the task gives that."""


def nested(student: Outputs, teacher: Outputs, sizes: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Both models' vectors, at each of these sizes or else whole."""
    vectors, wanted = both(student.embedding, target_of(teacher))
    if vectors.shape != wanted.shape:
        raise UserError(
            f"needs embeddings of one width, not {vectors.shape[1]} and {wanted.shape[1]}. "
            "Where the student has a space of its own, take `hint` or `feature`, which learn a projection."
        )
    return ((vectors[:, :size], wanted[:, :size]) for size in sizes or [vectors.shape[1]])


def target_of(teacher: Outputs) -> Tensor:
    target = teacher.get(TARGET)
    return teacher.embedding if target is None else target


@declare(capturable=True, samplewise=True)
class Align(nn.Module):
    """Give the teacher's own vector, with no projection in between, so that both can search one index.

    For embeddings s and t, (B, D): the mean of cosine · (1 - cos(s, t)) + squared · ‖s - t‖² / (2 ‖t‖²). For vectors of
    unit length the two terms are equal. With `data.dimensions`, t is on the teacher's first principal axes, and the
    loss is the mean over the sizes (Kusupati et al. 2022, "Matryoshka Representation Learning").
    """

    def __init__(
        self, context: LossContext, *, cosine: NonNegativeFloat = 0.5, squared: NonNegativeFloat = 0.5
    ) -> None:
        super().__init__()
        self.cosine, self.squared = cosine, squared
        self._sizes, self._is_unit = context.facts.get("vector_sizes", ()), context.facts.get("unit_length", False)

    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        terms = []
        for vectors, wanted in nested(student, teacher, self._sizes):
            if self._is_unit:  # a part of such a vector is shorter, and is scaled again when it is used
                vectors, wanted = F.normalize(vectors, dim=1), F.normalize(wanted, dim=1)
            error = (vectors - wanted).square().sum(1) / (2 * wanted.square().sum(1)).clamp(min=1e-12)
            terms.append((self.cosine * (1 - F.cosine_similarity(vectors, wanted)) + self.squared * error).mean())
        return sum(terms[1:], terms[0]) / len(terms)
