"""What embedding images and embedding texts share."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from kdforge import (
    Adaptation,
    Dataset,
    Facts,
    ModelContext,
    Outputs,
    Panel,
    Reporter,
    Scorer,
    Student,
    Targets,
    Task,
    Teacher,
    UserError,
)
from kdforge_plugins.embed.report import Found, NeighbourReport
from kdforge_plugins.embed.space import Encoder, Space
from kdforge_plugins.embed.start import start
from kdforge_plugins.embed.teacher import SpaceTeacher
from kdforge_plugins.evaluators.embedded import OVERLAP, Embedded, total


class _Scores(Scorer):
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._seen = names, Embedded()

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._seen.update(student, teacher, targets)

    def of(self, role: str) -> np.ndarray | None:
        return self._seen.scores(self._seen.best_score, role) if self._seen.best_score in self._names else None


class Embedding(Task):
    """Its score is Spearman's where validation has scored pairs, recall at 1 where it has labels, or else overlap."""

    imitates = True
    baseline_loss = "cosine_softmax"
    evaluators = ("neighbours", "index")
    predicts_from = ("embedding",)
    score_scale, score_unit = 100.0, "points"

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.score, self.score_in_training = facts.get("scores", (OVERLAP, OVERLAP))
        self._space = Space.of({"vector_sizes": (), **facts}) or Space((), 0, True)

    def scorer(self) -> Scorer:
        return _Scores((self.score, self.score_in_training))

    def aggregate(self, scores: np.ndarray) -> float:
        return total(scores)

    def teacher_for(self, teacher: Teacher, context: ModelContext) -> Teacher:
        return SpaceTeacher(teacher, context)

    def start(self, student: Student, teacher: Any, adaptation: Adaptation) -> None:
        if isinstance(student, Encoder):
            start(student, teacher, self._space, adaptation)

    def showing(self, split: Any, panel: Panel, found: Found) -> Panel:
        """The panel with these samples in it, where they can be shown."""
        return panel

    def reporters(self, data: Dataset) -> list[Reporter]:
        return [NeighbourReport(partial(self.showing, data.val))]

    def predictions(self, names: Sequence[str], outputs: Outputs, classes: list[str]) -> Iterable[dict[str, Any]]:
        raise UserError("this student gives vectors. Use `kdforge embed`, or in Python, its `embed`.")

    def shortened(self, embeddings: Tensor, dimensions: int) -> Tensor:
        if dimensions not in (sizes := self._space.dimensions or (embeddings.shape[1],)):
            raise UserError(f"this student was trained for {', '.join(map(str, sizes))}.", "dimensions")
        return self._space.finished(embeddings[:, :dimensions])
