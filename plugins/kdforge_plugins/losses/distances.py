"""Distances between all pairs of a batch, from one Gram matrix."""

import torch
from torch import Tensor

# Below this share of the points' squared norms, a squared distance is the Gram matrix's rounding error.
_COINCIDENT = 1e-12


def centred(points: Tensor) -> Tensor:
    """(B, D) in float64, where neither autocast nor TF32 reaches, and without the offset that would cancel badly."""
    points = points.flatten(1).double()
    return points - points.mean(0)


def half_squared_distances(centred_points: Tensor) -> Tensor:
    """(B, B) of d² / 2, exactly 0 for points that coincide."""
    gram = centred_points @ centred_points.T
    halves = gram.diagonal() / 2
    sums = halves[:, None] + halves
    gaps = sums - gram
    return torch.where(gaps <= _COINCIDENT * sums, 0, gaps)


def relative_distances(points: Tensor) -> Tensor:
    """(B, B) distances over their off-diagonal mean. Where a distance is 0, so is its gradient."""
    squares = half_squared_distances(centred(points))
    distances = torch.where(squares == 0, 0, squares.clamp(min=1e-300).sqrt())
    mean = distances.sum() / max(len(points) * (len(points) - 1), 1)
    return (distances / torch.where(mean > 0, mean, 1)).to(points.dtype)
