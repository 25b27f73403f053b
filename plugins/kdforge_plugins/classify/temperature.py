"""Calibrates confidence by dividing the logits by one number."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kdforge import Calibration, Dataset, Outputs, Student, Targets, UserError
from kdforge_plugins.classify.classifier import Classifier
from kdforge_plugins.evaluators.calibration import calibration_error

_LEAST_LABELLED, _WIDEST = 20, math.log(20)


class Temperature(Calibration):
    """Fitted on every other labelled validation sample, and kept only if it does the rest no harm."""

    def __init__(self, student: Student, data: Dataset) -> None:
        if data.val.labelled.sum() < _LEAST_LABELLED:
            raise UserError(f"needs {_LEAST_LABELLED} or more labelled validation samples.")
        if not isinstance(student, Classifier):
            raise UserError("works with the built-in students only.")
        student.scale_logits(1)  # refuses now what it would refuse later
        self._student = student
        self._batches: list[tuple[Tensor, Tensor]] = []

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._batches.append((student.logits[targets.labelled].cpu(), targets.labels[targets.labelled].cpu()))

    def compute(self) -> dict[str, float]:
        from scipy.optimize import minimize_scalar

        logits, labels = map(torch.cat, zip(*self._batches, strict=True))
        doubt = 2 / (len(labels) + 4)  # or a half with no mistake would call for certainty

        def loss(log_temperature: float) -> float:
            return float(F.cross_entropy(logits[::2] / math.exp(log_temperature), labels[::2], label_smoothing=doubt))

        def error(temperature: float) -> float:
            confidence, guesses = (logits[1::2] / temperature).softmax(1).max(1)
            return calibration_error(confidence, guesses == labels[1::2])

        fitted = math.exp(minimize_scalar(loss, bounds=(-_WIDEST, _WIDEST)).x)
        fitted = fitted if error(fitted) <= error(1) else 1.0
        return {
            "calibration.temperature": fitted,
            "calibration.ece_before": error(1),
            "calibration.ece_after": error(fitted),
        }

    def apply(self, metrics: dict[str, float]) -> None:
        self._student.scale_logits(1 / metrics["calibration.temperature"])
