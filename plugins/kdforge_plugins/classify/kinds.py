"""What differs between one class a sample, several labels, and numbers: their losses, and the probe that fits them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kdforge import Facts, Split
from kdforge_plugins.classify.probe import fit_probe

LOSSES = {"class": ("ce", "hkd"), "several": ("bce", "bce_teacher"), "numbers": ("mse", "mse_teacher")}
"""For each kind, the loss on the labels, and the one on the teacher's logits."""

_RIDGE_PENALTIES = np.logspace(-1, 6, 15)


def kind_in(facts: Facts) -> str:
    return facts.get("labels", "class")


def labels_at(split: Split, rows: np.ndarray) -> Tensor:
    """Classes, (N,), or else values, (N, C)."""
    targets = split.batch_targets(rows, 0)
    return targets.truth if targets.labels is None else targets.labels


def fit_head(
    kind: str,
    features: Tensor,
    labels: Tensor,
    classes: int,
    advance: Callable[[int], None] = lambda count: None,
    given: tuple[Tensor, Tensor] | None = None,
) -> dict[str, Tensor]:
    """As `fit_probe`, for any kind of label."""
    return _ridge(features, labels) if kind == "numbers" else fit_probe(features, labels, classes, advance, given)


def _ridge(features: Tensor, values: Tensor) -> dict[str, Tensor]:
    """Each column gets the penalty that leaving one out finds best, on the rows where it is known."""
    from sklearn.linear_model import RidgeCV

    points, wanted = features.cpu().double().numpy(), values.cpu().double().numpy()
    spread = points.std(0)
    spread = spread.clip(min=1e-3 * spread.mean() or 1.0)  # a nearly dead feature must not be blown up
    weight, bias = np.zeros((wanted.shape[1], points.shape[1])), np.zeros(wanted.shape[1])
    patterns, pattern_of = np.unique(~np.isnan(wanted).T, axis=0, return_inverse=True)
    for number, known in enumerate(patterns):
        if known.sum() > 1:
            columns = pattern_of == number
            fit = RidgeCV(_RIDGE_PENALTIES, alpha_per_target=True).fit(
                points[known] / spread, wanted[known][:, columns]
            )
            weight[columns], bias[columns] = fit.coef_ / spread, fit.intercept_
    return {"weight": torch.tensor(weight).to(features), "bias": torch.tensor(bias).to(features)}
