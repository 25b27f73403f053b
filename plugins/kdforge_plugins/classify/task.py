"""What the tasks that end in a classifier share, and those with one class for each sample."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from kdforge import (
    Adaptation,
    Calibration,
    Dataset,
    Facts,
    Outputs,
    Panel,
    Reporter,
    Split,
    Student,
    Targets,
    Task,
    Teacher,
    UserError,
)
from kdforge_plugins.classify.guess_report import review
from kdforge_plugins.classify.kinds import kind_in
from kdforge_plugins.classify.probe import held_out_hits
from kdforge_plugins.classify.report import Answers, ClassReport
from kdforge_plugins.classify.sampling import sample_by_class
from kdforge_plugins.classify.suggesting import suggestions
from kdforge_plugins.classify.teacher import ClassifierTeacher
from kdforge_plugins.classify.temperature import Temperature

_LEAST_IN_CLASS = 8


class Classifying(Task):
    baseline_loss = "ce"
    evaluators: ClassVar[tuple[str, ...]] = ("accuracy", "relation")
    predicts_from = ("logits",)
    score, score_scale, score_unit = "top1", 100.0, "points"

    facts: Facts = Dataset.facts

    def __init__(self, facts: Facts = facts) -> None:
        self.facts = facts

    def showing(self, split: Any, panel: Panel, answers: Answers) -> Panel:
        """The panel with these samples in it, where they can be shown."""
        return panel

    def reporters(self, data: Dataset) -> list[Reporter]:
        return [ClassReport(data, partial(self.showing, data.val))]

    def review_teacher(self, teacher: Teacher, adaptation: Adaptation) -> list[Panel]:
        return review(teacher, adaptation, partial(self.showing, adaptation.data.train))

    def unscored_verdict(self, metrics: Mapping[str, float]) -> str:
        if "agreement.top1" not in metrics or "student.top1" in metrics:
            return ""
        share = f"{metrics['agreement.top1']:.1%}"
        return f"The student's agreement with the teacher is {share}. That is no accuracy, since both may be wrong."

    def suggestions(self, teacher: Teacher, adaptation: Adaptation, count: int) -> list[dict[str, Any]]:
        if kind_in(self.facts) != "class":
            raise UserError("`suggest` is for one class a sample.")
        return suggestions(teacher, adaptation, count, self.named_by)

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

    def predictions(
        self, names: Sequence[str], outputs: Outputs, classes: list[str], *, top_k: int = 0, probabilities: bool = False
    ) -> Iterator[dict[str, Any]]:
        if outputs.logits is None:
            raise UserError(
                "this student was trained with no classes. Its embeddings come from kdforge.load(RUN).embed."
            )
        for name, odds in zip(names, self.probabilities(outputs.logits).double().cpu().numpy(), strict=True):
            ranked = np.argsort(-odds, kind="stable")
            row, rounded = {self.named_by: name, **self.answer(odds, ranked, classes)}, odds.round(6)
            if top_k:
                row["top"] = [{"label": classes[at], "confidence": rounded[at].item()} for at in ranked[:top_k]]
            if probabilities:
                row["probabilities"] = dict(zip(classes, rounded.tolist(), strict=True))
            yield row

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def answer(self, odds: np.ndarray, ranked: np.ndarray, classes: list[str]) -> dict[str, Any]:
        return {"label": classes[ranked[0]], "confidence": round(odds[ranked[0]].item(), 6)}
