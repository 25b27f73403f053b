from typing import Annotated, Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from kdforge import Outputs, Targets, declare
from kdforge_plugins.losses.distances import centred, half_squared_distances, near_float64, points_gradient
from kdforge_plugins.losses.numerics import MASKED, both, without_autocast
from kdforge_plugins.losses.rkd_distance import Form

_BLOCK_NUMBERS = {"cpu": 2**18, "cuda": 2**25}  # a CPU wants its cache; a GPU, few launches
_FLOAT32_RANGE = 1e-3  # the least ratio of squared distances at which float32 cosines keep five digits


@declare(weight="auto", relational=True, capturable=True)
@without_autocast
def rkd_angle(
    student: Outputs,
    teacher: Outputs,
    targets: Targets,
    *,
    form: Form = "huber",
    temperature: Annotated[PositiveFloat, "of the softmax form"] = 0.08,
) -> Tensor:
    """Match the angles that triples of samples make.

    For embeddings f of (B, D), a_ijk is the cosine at i between f_j - f_i and f_k - f_i, and 0 where either is zero.
    "huber" averages the Huber loss over all B³ entries: Park et al. 2019, "Relational Knowledge Distillation".
    "softmax" is not from that paper: it averages over pairs (i, j) the KL between softmaxes over k of a_ijk / T,
    with i, j and k all different. Cosines come from distances, a block of anchors at a time, in O(B²) memory.
    """
    student_points, teacher_points = both(student.embedding, teacher.embedding)
    if len(student_points) < 3:
        return student_points.sum() * 0
    sides = map(near_float64, (student_points, teacher_points))
    return _Angles.apply(*sides, temperature if form == "softmax" else None).to(student_points.device)


class _Cosines:
    """With q = d² / 2 and r = 1 / d, the law of cosines reads a_ijk = r_ij r_ik (q_ij + q_ik - q_jk).

    The cosines come divided by a temperature, which costs nothing when it is folded into r.
    """

    def __init__(self, q: Tensor, dtype: torch.dtype, anchors: int, temperature: float) -> None:
        self.q = q.to(dtype)
        self.r = (2 * temperature * self.q).rsqrt_().nan_to_num_(posinf=0)
        self._block = self.q.new_empty(anchors, *q.shape)

    def at(self, anchors: slice) -> Tensor:
        q, r = self.q[anchors], self.r[anchors]
        block = torch.sub(q[:, :, None], self.q, out=self._block[: len(q)])
        return block.add_(q[:, None]).mul_(r[:, :, None]).mul_(r[:, None])


def _huber(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss and its slope in `student`."""
    gap = torch.sub(student, teacher, out=teacher).view(-1)
    slope = gap.clamp(-1, 1)
    return slope.dot(gap) - slope.dot(slope) / 2, slope.view_as(student)


def _softmax(student: Tensor, teacher: Tensor, first_anchor: int) -> tuple[Tensor, Tensor]:
    """The summed loss and its slope in `student`. Rows with j = i are the same on both sides, and so add nothing."""
    logs = []
    for logits in (student, teacher):
        logits.diagonal(0, 1, 2).fill_(MASKED)  # k = j
        logits.diagonal(first_anchor, 0, 2).fill_(MASKED)  # k = i
        logs.append(logits.log_softmax(2))
    gap = logs[1] - logs[0]
    p_ours, p_theirs = logs[0].exp_(), logs[1].exp_()
    return p_theirs.view(-1).dot(gap.view(-1)), p_ours.sub_(p_theirs)


class _Angles(torch.autograd.Function):
    """Takes the gradient in the same pass as the value, so that no block has to be kept."""

    @staticmethod
    def forward(context: Any, student: Tensor, teacher: Tensor, temperature: float | None) -> Tensor:
        count, points = len(student), centred(student)
        squares = torch.stack([half_squared_distances(points), half_squared_distances(centred(teacher))])
        scales = squares.mean((1, 2), keepdim=True).clamp_(min=1e-300)
        squares /= scales
        # Asking a GPU whether points nearly coincide would stall it, and these passes are bound by memory anyway.
        crowded = student.is_cuda or bool(((squares > 0) & (squares < _FLOAT32_RANGE)).any())
        dtype = torch.float64 if crowded else student.dtype
        step = min(count, max(1, _BLOCK_NUMBERS.get(student.device.type, 2**18) // count**2))
        student_cosines, teacher_cosines = (_Cosines(side, dtype, step, temperature or 1) for side in squares)

        total, q_slope = points.new_zeros(()), torch.zeros_like(student_cosines.q)
        for first in range(0, count, step):
            anchors = slice(first, first + step)
            cosines, r = student_cosines.at(anchors), student_cosines.r[anchors]
            if temperature is None:
                value, slope = _huber(cosines, teacher_cosines.at(anchors))
            else:
                value, slope = _softmax(cosines, teacher_cosines.at(anchors), first)
            total += value
            through_r = _over_both_arms(cosines.mul_(slope), symmetric=temperature is None)
            slope.mul_(r[:, :, None]).mul_(r[:, None])
            through_r *= r.square() * (temperature or 1)
            q_slope[anchors] += _over_both_arms(slope, symmetric=temperature is None) - through_r
            q_slope -= slope.sum(0) if len(slope) > 1 else slope[0]

        terms = count**3 if temperature is None else count * (count - 1)
        q_gradient = q_slope.double().masked_fill_(squares[0] == 0, 0) / (scales[0] * terms)
        context.save_for_backward(points_gradient(points, q_gradient).to(student.dtype).view_as(student))
        return (total / terms).to(student.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream * context.saved_tensors[0], None, None


def _over_both_arms(block: Tensor, symmetric: bool) -> Tensor:
    """For each (i, m), the sum of the entries in which m is j or k."""
    return 2 * block.sum(2) if symmetric else block.sum(2) + block.sum(1)
