"""Arithmetic that several losses share."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")


def precise(tensor: Tensor) -> Tensor:
    """At least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def both(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """At least float32, and no gradient for the teacher. The core sees to that; a user's own loop may not."""
    return precise(student), precise(teacher.detach())


def without_autocast[**Arguments](loss: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    @functools.wraps(loss)
    def wrapped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Tensor:
        gpu = torch.accelerator.current_accelerator(check_available=True)
        with torch.autocast("cpu", enabled=False), torch.autocast(gpu.type if gpu else "cpu", enabled=False):
            return loss(*arguments, **options)

    return wrapped


def kl_rows(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(teacher ‖ student) between the softmaxes over the last dimension."""
    log_teacher = teacher_logits.log_softmax(-1)
    return (log_teacher.exp() * (log_teacher - student_logits.log_softmax(-1))).sum(-1)


def gram_gap(student: Tensor, teacher: Tensor) -> Tensor:
    """‖S Sᵀ - T Tᵀ‖² for each sample, from (B, n, a) and (B, n, b), by whichever way needs the smaller matrices."""
    if student.shape[1] <= student.shape[2] + teacher.shape[2]:
        return (student @ student.mT - teacher @ teacher.mT).square().sum((1, 2))
    own, other, cross = (
        (a.mT @ b).square().sum((1, 2)) for a, b in ((student, student), (teacher, teacher), (student, teacher))
    )
    return own + other - 2 * cross


# Far below any logit, yet finite: with -inf, a masked entry's 0 · (-inf + inf) would be NaN.
MASKED = -1e30
