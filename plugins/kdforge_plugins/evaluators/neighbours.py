import torch.nn.functional as F

from kdforge import Evaluator, EvaluatorContext, Facts, Outputs, Targets
from kdforge_plugins.evaluators.embedded import OVERLAP, RECALL, SPEARMAN, Embedded, total


class Neighbours(Evaluator):
    """How the validation samples find each other, by cosine.

    `overlap_at_10` is the share of the teacher's ten nearest that are the student's too. With labels, `recall_at_1` is
    the share whose nearest is of their class, and `map` the mean average precision. With scored pairs, `spearman` is
    the rank correlation of cosines and scores. `cosine` is that between both models' vectors, in the teacher's space.
    A smaller one of nested `data.dimensions` adds the same with its size, as `spearman.64`.
    """

    def __init__(self, context: EvaluatorContext) -> None:
        self._seen, self._facts = Embedded(), context.facts

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._seen.update(student, teacher, targets)

    def compute(self) -> dict[str, float]:
        seen, metrics = self._seen, {}
        smaller = [("student", width) for width in self._facts.get("vector_sizes", ())[-2::-1]]
        for role, width in [("student", None), ("teacher", None), *smaller]:
            size = f".{width}" if width else ""
            for name in (SPEARMAN, RECALL, OVERLAP)[: 3 if role == "student" else 2]:
                if (scores := seen.scores(name, role, width)) is not None:
                    metrics[f"{role}.{name}{size}"] = total(scores)
            if f"{role}.{RECALL}{size}" in metrics:
                metrics[f"{role}.map{size}"] = seen.mean_average_precision(role, width)
        if shares_space(seen, self._facts):
            metrics["student.cosine"] = float(
                F.cosine_similarity(seen.vectors["student"], seen.vectors["teacher"]).mean()
            )
        return metrics


def shares_space(seen: Embedded, facts: Facts) -> bool:
    return (
        "teacher_width" in facts
        and not facts["vector_sizes"]
        and len(seen.vectors) == 2
        and len({each.shape for each in seen.vectors.values()}) == 1
    )
