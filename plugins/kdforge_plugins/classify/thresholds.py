"""The probability from which a student gives each of several labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge import Fitting, Outputs, Targets

_LEAST_EACH_WAY = 20  # samples with a label, and without it, from which its own threshold beats the shared one


class Thresholds(Fitting):
    """Each is where F1 is highest. Rarer labels share the one that is best for all labels together."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, Tensor]] = []

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._batches.append((student.logits[targets.labelled].cpu(), targets.truth[targets.labelled].cpu()))

    def facts(self) -> dict[str, Any]:
        logits, truth = (torch.cat(parts).double() for parts in zip(*self._batches, strict=True))
        scores, has = logits.numpy(), truth.numpy() > 0.5
        shared = _best(scores.ravel(), has.ravel()) if has.any() and not has.all() else 0.0
        best = [
            _best(own, given) if min(given.sum(), (~given).sum()) >= _LEAST_EACH_WAY else shared
            for own, given in zip(scores.T, has.T, strict=True)
        ]
        return {"thresholds": torch.tensor(best).sigmoid().tolist()}


def _best(logits: np.ndarray, has: np.ndarray) -> float:
    """Halfway to the next lower logit, so that no withheld sample lies on it."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, cuts = precision_recall_curve(has, logits)
    best = int((precision * recall / (precision + recall).clip(min=1e-12))[:-1].argmax())
    return float(cuts[max(best - 1, 0) : best + 1].mean())
