"""What every task with one class for each sample shares."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from kdforge import Calibration, Dataset, Outputs, Student, Targets, Task, UserError
from kdforge_plugins.classify.temperature import Temperature


class Classifying(Task):
    named_by: ClassVar[str] = "path"
    """The column of a prediction that says which sample it is."""

    baseline_loss = "ce"
    evaluators: ClassVar[tuple[str, ...]] = ("accuracy", "relation")
    predicts_from = ("logits",)
    score, score_scale, score_unit = "top1", 100.0, "points"

    def scores(self, outputs: Outputs, targets: Targets) -> Tensor | None:
        if outputs.logits is None:
            return None
        return torch.where(targets.labelled, (outputs.logits.argmax(1) == targets.labels).float(), torch.nan)

    def baseline_options(self) -> dict[str, Any]:
        return {"label_smoothing": 0.1}

    def weak_teacher_advice(self, teacher: dict[str, Any]) -> str:
        return (
            super().weak_teacher_advice(teacher) if teacher.get("adapt") == "finetune" else 'try `adapt = "finetune"`'
        )

    def calibration(self, student: Student, data: Dataset) -> Calibration:
        return Temperature(student, data)

    def predictions(self, names: Sequence[str], outputs: Outputs, classes: list[str]) -> Iterator[dict[str, Any]]:
        if outputs.logits is None:
            raise UserError(
                "this student was trained with no classes. Its embeddings come from kdforge.load(RUN).embed."
            )
        confidences, labels = outputs.logits.softmax(1).max(1)
        for name, label, confidence in zip(names, labels.tolist(), confidences.tolist(), strict=True):
            yield {self.named_by: name, "label": classes[label], "confidence": round(confidence, 6)}
