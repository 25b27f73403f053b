"""The space that a student's vectors lie in, and what a student needs to be put there."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from kdforge import Adaptation, Facts

POOLED = "extras.pooled"
"""What an encoder's head takes."""


@dataclass(frozen=True)
class Space:
    """The teacher's own, or with `dimensions`, its first principal axes. Its vectors may be of `unit` length."""

    dimensions: tuple[int, ...]
    teacher_width: int
    unit: bool

    @classmethod
    def of(cls, facts: Facts) -> Space | None:
        """None for another kind of job."""
        if "vector_sizes" not in facts:
            return None
        return cls(tuple(facts["vector_sizes"]), facts.get("teacher_width", 0), facts.get("unit_length", True))

    @property
    def width(self) -> int:
        """0 where the student may keep its own."""
        return max(self.dimensions, default=self.teacher_width)

    def finished(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors.float(), dim=1) if self.unit else vectors


class Encoder:
    """A student whose embedding is a linear head on its `POOLED` output."""

    has_new_head = False

    def embed_in(self, space: Space, has_learned_it: bool = False) -> None:
        """Give it a head for the space, unless it `has_learned_it` and has one of that width."""

    def begin(self, adaptation: Adaptation) -> None:
        """Set whatever lies under the head and didn't come with its weights."""

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        raise NotImplementedError
