"""Starts a student's head at the least-squares fit to the teacher, so that no step is spent on a random one."""

import numpy as np
import torch
from torch import Tensor

from kdforge import Adaptation
from kdforge_plugins.classify.evidence import output_of
from kdforge_plugins.classify.sampling import outputs_on
from kdforge_plugins.embed.space import POOLED, Encoder, Space
from kdforge_plugins.embed.teacher import SpaceTeacher, principal_axes, sampled_rows
from kdforge_plugins.losses.align import TARGET

_PENALTIES = np.logspace(-4, 1, 11)  # as shares of a feature's mean sum of squares


def start(student: Encoder, teacher: SpaceTeacher | None, space: Space, adaptation: Adaptation) -> None:
    """With no teacher, the head keeps the principal axes of the student's own features."""
    student.begin(adaptation)
    if not student.has_new_head:
        return
    split, rows = adaptation.data.train, sampled_rows(adaptation)
    targets = output_of(adaptation, split, rows, teacher, TARGET) if teacher else None
    with adaptation.console.progress("Fitting the student's head", len(rows)) as meter:
        order = split.by_size(rows, 0)
        (features,) = outputs_on(student, split, order, [POOLED], adaptation.device, meter.advance)  # type: ignore[arg-type]
    features = features[np.argsort(order)]
    if targets is None:
        axes = principal_axes(features).T[: space.width]
        student.set_head(torch.eye(space.width, len(axes)) @ axes, torch.zeros(space.width))
    else:
        student.set_head(*ridge(features, targets))


def ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A weight and a bias, with the penalty that does best on each row when that is left out."""
    from sklearn.linear_model import RidgeCV

    scale = max(float(features.var(0).mean()), 1e-12) * len(features)
    fit = RidgeCV(alphas=scale * _PENALTIES).fit(features.double().numpy(), targets.double().numpy())
    weight, bias = (torch.tensor(each, dtype=torch.float32) for each in (fit.coef_, fit.intercept_))
    return weight.view(targets.shape[1], -1), bias.view(-1)
