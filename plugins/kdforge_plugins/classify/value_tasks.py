"""Tasks whose samples have several labels, or numbers. Each goes before the task for one class of the same samples."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdforge import Calibration, Dataset, Fitting, Outputs, Reporter, Split, Student, Targets, Task, Teacher
from kdforge_plugins.classify.kinds import fit_head, kind_in
from kdforge_plugins.classify.task import Classifying
from kdforge_plugins.classify.thresholds import Thresholds
from kdforge_plugins.classify.value_reports import LabelsReport, NumbersReport
from kdforge_plugins.evaluators.multilabel import mean_average_precision
from kdforge_plugins.evaluators.regression import mean_r2

_FOLDS, _LEAST_SCREENED = 4, 16


class _WithValues(Classifying):
    def scores(self, outputs: Outputs, targets: Targets) -> Tensor | None:
        """(B, 2, C): the logits, and what they should be."""
        if outputs.logits is None:
            return None
        both = torch.stack([outputs.logits, targets.truth], 1)
        return both.masked_fill(~targets.labelled[:, None, None], torch.nan)

    def baseline_options(self) -> dict[str, Any]:
        return {}

    def calibration(self, student: Student, data: Dataset) -> Calibration:
        return Task.calibration(self, student, data)

    def screening_rows(self, split: Split, most: int) -> np.ndarray:
        rows = np.random.default_rng(0).permutation(np.flatnonzero(split.labelled))[:most]
        return rows if len(rows) >= _LEAST_SCREENED else rows[:0]

    def screening_score(self, teacher: Teacher, outputs: Outputs, targets: Targets) -> float | None:
        """That of a cross-validated probe."""
        features, truth = outputs.get(self.screened_outputs(teacher)[0]), targets.truth
        if features is None or not features.isfinite().all():
            return None
        logits = torch.zeros_like(truth)
        for held in (torch.arange(len(truth)) % _FOLDS == fold for fold in range(_FOLDS)):
            probe = fit_head(kind_in(self.facts), features[~held], truth[~held], truth.shape[1])
            logits[held] = F.linear(features[held], probe["weight"], probe["bias"])
        score = self.aggregate(torch.stack([logits, truth], 1).numpy())
        return None if np.isnan(score) else max(score, 0.0)


class SeveralLabels(_WithValues):
    baseline_loss, score = "bce", "map"
    evaluators: ClassVar[tuple[str, ...]] = ("multilabel", "relation")

    def aggregate(self, scores: np.ndarray) -> float:
        return mean_average_precision(scores[:, 0], scores[:, 1])

    def fitting(self) -> Fitting:
        return Thresholds()

    def reporters(self, data: Dataset) -> list[Reporter]:
        return [LabelsReport(data, partial(self.showing, data.val))]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def answer(self, odds: np.ndarray, ranked: np.ndarray, classes: list[str]) -> dict[str, Any]:
        given = ranked[(odds >= self.facts["thresholds"])[ranked]]
        return {"labels": [classes[at] for at in given], "confidences": odds[given].round(6).tolist()}


class Numbers(_WithValues):
    baseline_loss, score = "mse", "r2"
    evaluators: ClassVar[tuple[str, ...]] = ("regression", "relation")

    def aggregate(self, scores: np.ndarray) -> float:
        return mean_r2(scores[:, 0], scores[:, 1])

    def reporters(self, data: Dataset) -> list[Reporter]:
        return [NumbersReport(data, partial(self.showing, data.val))]

    def predictions(  # type: ignore[override]
        self, names: Sequence[str], outputs: Outputs, classes: list[str]
    ) -> Iterator[dict[str, Any]]:
        for name, numbers in zip(names, outputs.logits.tolist(), strict=True):
            yield {self.named_by: name, "values": {c: float(f"{n:.7g}") for c, n in zip(classes, numbers, strict=True)}}
