"""Distances between all pairs of a batch, from one Gram matrix."""

from typing import Any

import torch
from torch import Tensor

# Below this share of the points' squared norms, a squared distance is the Gram matrix's rounding error.
_COINCIDENT = 1e-12


def near_float64(points: Tensor) -> Tensor:
    """Apple's GPUs have no float64, so there the points go to the CPU."""
    return points.cpu() if points.is_mps else points


def centred(points: Tensor) -> Tensor:
    """(B, D) in float64, where neither autocast nor TF32 reaches, and without the offset that would cancel badly."""
    points = points.flatten(1).double()
    return points - points.mean(0)


def half_squared_distances(centred_points: Tensor) -> Tensor:
    """(B, B) of q = d² / 2, exactly 0 for points that coincide. It takes no gradient: see `points_gradient`."""
    gram = centred_points @ centred_points.T
    halves = gram.diagonal() / 2
    sums = halves[:, None] + halves
    gaps = sums - gram
    return gaps.masked_fill_(gaps <= sums.mul_(_COINCIDENT), 0)


def points_gradient(centred_points: Tensor, q_gradient: Tensor) -> Tensor:
    """The slope of q_ij in point i is f_i - f_j, so one product sums over all pairs."""
    pulls = q_gradient + q_gradient.T
    return (pulls.sum(1).diag() - pulls) @ centred_points


def relative_distances(points: Tensor) -> Tensor:
    """(B, B) distances over their off-diagonal mean. Where a distance is 0, so is its gradient."""
    return _RelativeDistances.apply(near_float64(points)).to(points.device)


class _RelativeDistances(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, given: Tensor) -> Tensor:
        points, context.pairs = centred(given), max(len(given) * (len(given) - 1), 1)
        distances = half_squared_distances(points).mul_(2).sqrt_()
        mean = (distances.sum() / context.pairs).clamp_(min=1e-150)
        context.save_for_backward(points, distances, mean)
        context.shape = given.shape
        return (distances / mean).to(given.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> Tensor:
        points, distances, mean = context.saved_tensors
        through_mean = (upstream * distances).sum() / (mean * context.pairs)
        q_gradient = ((upstream.double() - through_mean) / (mean * distances)).masked_fill_(distances == 0, 0)
        return points_gradient(points, q_gradient).to(upstream.dtype).view(context.shape)
