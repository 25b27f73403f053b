"""Labels as losses need them, where rows may be unlabelled, mixed or weighted."""

from collections.abc import Callable

import torch
from torch import Tensor

from kdforge import Targets


def over_labels(targets: Targets, by_row: Callable[[Tensor], Tensor]) -> Tensor:
    """`by_row(labels)` for each row, blended over both labels of a mixed one. Unlabelled rows get class 0."""
    values = by_row(targets.labels.clamp(min=0))
    if targets.mixed_labels is None:
        return values
    mix = targets.mix.view(-1, *[1] * (values.ndim - 1))
    return mix * values + (1 - mix) * by_row(targets.mixed_labels.clamp(min=0))


def labelled_mean(values: Tensor, targets: Targets) -> Tensor:
    """The mean over the labelled rows, or 0 if there are none. It masks, since indexing would stall a GPU."""
    weighted = values if targets.weights is None else values * targets.weights
    return torch.where(targets.labelled, weighted, 0).sum() / targets.labelled.sum().clamp(min=1)
