from typing import Annotated

import torch
from pydantic import Field

from kdforge import Evaluator, EvaluatorContext, Outputs, Targets
from kdforge_plugins.evaluators.embedded import TOP, Embedded, shared_share
from kdforge_plugins.evaluators.nearest import MOST_QUERIES, nearest_in
from kdforge_plugins.evaluators.neighbours import shares_space


class Index(Evaluator):
    """Validation samples as queries in an index of training samples, by cosine. Measured at the end of a run.

    `index.overlap_at_10` is the share of the teacher's ten nearest that the student finds in its own index, and
    `teacher_index.overlap_at_10` that in the teacher's. `index.recall_at_1` and `teacher_index.recall_at_1` are the
    share whose nearest is of their class, among the queries whose class is in the index.
    """

    final_only = True

    def __init__(
        self, context: EvaluatorContext, *, samples: Annotated[int, Field(ge=2), "most in the index"] = 5000
    ) -> None:
        self.most_indexed, self._facts = samples, context.facts
        self._index, self._queries = Embedded(), Embedded()

    def index(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._index.update(student, teacher, targets)

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._queries.update(student, teacher, targets)

    def compute(self) -> dict[str, float]:
        index, queries, metrics = self._index, self._queries, {}
        if "student" not in index.vectors:
            return {}
        rows = queries.distinct[:: -(-len(queries.distinct) // MOST_QUERIES)]
        searches = {f"{role}.index": (role, role) for role in index.vectors}
        searches |= {"student.teacher_index": ("student", "teacher")} if shares_space(queries, self._facts) else {}
        labels, labelled = queries.labels[rows], index.labels >= 0
        is_known = torch.isin(labels, index.labels[labelled])
        found = {
            name: nearest_in(index.vectors[of], queries.vectors[by][rows], TOP) for name, (by, of) in searches.items()
        }
        for name, (by, of) in searches.items():
            if by == "student" and "teacher.index" in found:
                metrics[f"{name}.overlap_at_10"] = float(shared_share(found[name], found["teacher.index"]).mean())
            if is_known.any():
                first = nearest_in(index.vectors[of][labelled], queries.vectors[by][rows[is_known]], 1)[:, 0]
                metrics[f"{name}.recall_at_1"] = float(
                    (index.labels[labelled][first] == labels[is_known]).float().mean()
                )
        return metrics
