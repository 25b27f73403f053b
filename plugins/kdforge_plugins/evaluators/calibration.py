from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from kdforge import Outputs
from kdforge_plugins.evaluators.each_model import EachModel

BINS = 15


class Calibration(EachModel):
    """The expected calibration error, `ece`, for the student and the teacher.

    It is the mean gap between confidence and accuracy, over equally wide bins of confidence.
    """

    lower_is_better = ("student.ece", "teacher.ece")

    def __init__(self, *, bins: Annotated[int, Field(ge=1, le=1000)] = BINS) -> None:
        super().__init__()
        self._bins = bins

    def keep(self, outputs: Outputs) -> Tensor | None:
        return None if outputs.logits is None else torch.stack(outputs.logits.softmax(1).max(1), 1)

    def measure(self, kept: Tensor, labels: Tensor) -> dict[str, float]:
        return {"ece": calibration_error(kept[:, 0], kept[:, 1] == labels, self._bins)}


def calibration_error(confidence: Tensor, right: Tensor, bins: int = BINS) -> float:
    which = (confidence * bins).long().clamp(0, bins - 1)
    return float(which.bincount(confidence.double() - right.double()).abs().sum() / len(confidence))
