"""Labels as losses need them, where rows may be unlabelled, mixed or weighted."""

from collections.abc import Callable

import torch
from torch import Tensor

from kdforge import Targets, UserError


def refuse_values(targets: Targets) -> None:
    if "scale" in getattr(targets, "extras", ()):  # `build_loss` has users who give no targets
        others = "For several labels take `bce` and `bce_teacher`, and for numbers `mse` and `mse_teacher`."
        raise UserError(f"is for one class a sample. {others}")


def values_of(targets: Targets, logits: Tensor) -> Tensor:
    """Several labels or numbers, in the shape of the logits. NaN is unknown."""
    if targets.truth is None:
        raise UserError(
            'needs data.labels = "several" or "numbers", or float labels. For one class a sample take `ce`.'
        )
    if targets.truth.shape != logits.shape:
        raise UserError(f"needs labels of the shape {tuple(logits.shape)}, not {tuple(targets.truth.shape)}.")
    return targets.truth.to(logits.dtype)


def over_labels(targets: Targets, by_row: Callable[[Tensor], Tensor]) -> Tensor:
    """`by_row(labels)` for each row, blended over both labels of a mixed one. Unlabelled rows get class 0."""
    refuse_values(targets)
    values = by_row(targets.labels.clamp(min=0))
    if targets.mixed_labels is None:
        return values
    mix = targets.mix.view(-1, *[1] * (values.ndim - 1))
    return mix * values + (1 - mix) * by_row(targets.mixed_labels.clamp(min=0))


def labelled_mean(values: Tensor, targets: Targets) -> Tensor:
    """The mean over the labelled rows, or 0 if there are none. It masks, since indexing would stall a GPU."""
    weighted = values if targets.weights is None else values * targets.weights
    return torch.where(targets.labelled, weighted, 0).sum() / targets.labelled.sum().clamp(min=1)
