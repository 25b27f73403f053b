from typing import Annotated

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from kdforge import Outputs, Targets, declare
from kdforge_plugins.losses.labels import labelled_mean, over_labels, refuse_values, values_of
from kdforge_plugins.losses.numerics import precise


@declare(needs_labels=True, capturable=True)
def ce(
    student: Outputs, teacher: Outputs, targets: Targets, *, label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
) -> Tensor:
    """Cross-entropy with the labels.

    The mean over the labelled rows of logits (B, C), and 0 for a batch with none. A mixed row counts each of its
    two labels by its share. In a loop of your own, the labels may be class probabilities, (B, C).
    """
    logits = precise(student.logits)
    if targets.labels is None:
        refuse_values(targets)
        return F.cross_entropy(logits, values_of(targets, logits), label_smoothing=label_smoothing)
    rows = over_labels(targets, lambda y: F.cross_entropy(logits, y, reduction="none", label_smoothing=label_smoothing))
    return labelled_mean(rows, targets)
