from sklearn.metrics import precision_recall_fscore_support
from torch import Tensor

from kdforge import Outputs
from kdforge_plugins.evaluators.each_model import EachModel


class Balanced(EachModel):
    """Balanced accuracy and macro F1, in which every class counts alike, for the student and the teacher.

    Both are means over the classes that the validation set has.
    """

    def keep(self, outputs: Outputs) -> Tensor | None:
        return None if outputs.logits is None else outputs.logits.argmax(1)

    def measure(self, kept: Tensor, labels: Tensor) -> dict[str, float]:
        _, recall, f1, _ = precision_recall_fscore_support(
            labels.cpu(), kept.cpu(), labels=labels.unique().tolist(), average="macro", zero_division=0
        )
        return {"balanced_accuracy": recall, "macro_f1": f1}
