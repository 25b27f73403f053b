from collections import Counter

from kdforge import Evaluator, Outputs, Targets
from kdforge_plugins.evaluators.each_model import classes_in


class Accuracy(Evaluator):
    """Top-1 and top-5 accuracy on the labelled samples, for the student and the teacher."""

    def __init__(self) -> None:
        self._hits: Counter[str] = Counter()
        self._labelled = 0

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._labelled += int(targets.labelled.sum())
        for role, logits in (("student", student.logits), ("teacher", teacher.logits)):
            if logits is not None:
                right = logits.topk(min(5, logits.shape[1])).indices == classes_in(targets)[:, None]
                self._hits[f"{role}.top1"] += int(right[:, 0].sum())
                self._hits[f"{role}.top5"] += int(right.sum())

    def compute(self) -> dict[str, float]:
        return {name: hits / self._labelled for name, hits in self._hits.items() if self._labelled}
