"""What every task with one class for each sample shares."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from kdforge import Calibration, Dataset, Outputs, Split, Student, Targets, Task, Teacher, UserError
from kdforge_plugins.classify.probe import held_out_hits
from kdforge_plugins.classify.sampling import sample_by_class
from kdforge_plugins.classify.teacher import ClassifierTeacher
from kdforge_plugins.classify.temperature import Temperature

_LEAST_IN_CLASS = 8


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

    def screening_rows(self, split: Split, most: int) -> np.ndarray:
        rows, _ = sample_by_class(split, most, _LEAST_IN_CLASS)
        return rows if len(rows) >= _LEAST_IN_CLASS else rows[:0]

    def screened_outputs(self, teacher: Teacher) -> Sequence[str]:
        return [teacher.options.probed_output() if isinstance(teacher, ClassifierTeacher) else "embedding"]

    def screening_score(self, teacher: Teacher, outputs: Outputs, targets: Targets) -> float | None:
        """That of a cross-validated probe."""
        embeddings = outputs.get(self.screened_outputs(teacher)[0])
        if embeddings is None or not embeddings.isfinite().all():
            return None
        classes, labels = targets.labels.unique(return_inverse=True)
        return float(held_out_hits(embeddings, labels, len(classes), folds=4).mean())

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
