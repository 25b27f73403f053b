from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from kdforge_plugins.evaluators.embeddings import OnEmbeddings

_BLOCK = 512


class Relation(OnEmbeddings):
    """The Pearson correlation between the student's and the teacher's distances, over pairs of validation samples.

    Self-pairs are left out. Pairs are taken a block at a time, so memory grows only with the embeddings. Every pair
    counts up to `neighbours` samples. Past that, each sample is paired with about that many others, spread evenly
    over the set, so that time stays linear too.
    """

    def __init__(
        self, *, neighbours: Annotated[int, Field(ge=2), "most others that a sample is paired with"] = 20_000
    ) -> None:
        super().__init__()
        self._neighbours = neighbours

    def measure(self, student: Tensor, teacher: Tensor) -> dict[str, float]:
        groups = -(-len(student) // self._neighbours)
        student_points, teacher_points = _standardised(student), _standardised(teacher)
        moments = student.new_zeros(3, 3, dtype=torch.float64)  # of (1, student_points, teacher_points)
        for group in range(groups):
            for x, y in zip(
                _distances(student_points[group::groups]), _distances(teacher_points[group::groups]), strict=True
            ):
                columns = torch.stack([torch.ones_like(x), x, y]).double()
                moments += columns @ columns.T
        means = moments[0, 1:] / moments[0, 0]
        covariance = moments[1:, 1:] / moments[0, 0] - means.outer(means)
        return {"relation.distance_correlation": float(covariance[0, 1] / covariance.diagonal().prod().sqrt())}


def _standardised(points: Tensor) -> Tensor:
    """Centred and of unit scale, where float32 distances from a matrix product lose least."""
    points = points - points.mean(0)
    return points / points.square().sum(1).mean().sqrt().clamp(min=1e-30)


def _distances(points: Tensor) -> Iterator[Tensor]:
    """Those of each pair, once."""
    blocks = points.contiguous().split(_BLOCK)
    for number, block in enumerate(blocks):
        yield torch.pdist(block) if len(block) > 1 else block.new_zeros(0)
        for later in blocks[number + 1 :]:
            yield torch.cdist(block, later).view(-1)
