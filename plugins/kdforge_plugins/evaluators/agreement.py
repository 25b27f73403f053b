from kdforge import Evaluator, Outputs, Targets
from kdforge_plugins.losses.numerics import kl_rows


class Agreement(Evaluator):
    """How alike the student's and the teacher's predictions are. Needs no labels.

    `agreement.top1` is the share of samples on which they pick the same class, and `agreement.kl` the mean
    KL(teacher ‖ student) of their probabilities.
    """

    lower_is_better = ("agreement.kl",)

    def __init__(self) -> None:
        self._samples, self._same, self._divergence = 0, 0, 0.0

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        if student.logits is not None and teacher.logits is not None:
            self._samples += len(student.logits)
            self._same += int((student.logits.argmax(1) == teacher.logits.argmax(1)).sum())
            self._divergence += float(kl_rows(student.logits, teacher.logits).sum())

    def compute(self) -> dict[str, float]:
        totals = {"agreement.top1": self._same, "agreement.kl": self._divergence}
        return {name: total / self._samples for name, total in totals.items() if self._samples}
