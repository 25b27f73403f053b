import numpy as np
from torch import Tensor

from kdforge import EvaluatorContext
from kdforge_plugins.evaluators.each_model import OnValues


class Multilabel(OnValues):
    """`map`, the mean average precision of the student and the teacher, and the saved student's F1.

    `map` and `macro_f1` are means over the labels that some validation sample has. `micro_f1` counts every answer
    alike. F1 goes by the student's thresholds, which are fitted on withheld training samples when the run ends.
    """

    def __init__(self, context: EvaluatorContext) -> None:
        super().__init__()
        self._thresholds = context.facts.get("thresholds")

    def measure(self, kept: Tensor, labels: Tensor) -> dict[str, float]:
        return {"map": mean_average_precision(kept.cpu().numpy(), labels.cpu().numpy())}

    def compute(self) -> dict[str, float]:
        metrics, (kept, labels) = super().compute(), self.gathered()
        labelled = ~labels[:, 0].isnan()
        if self._thresholds and (truth := labels[labelled].bool().cpu().numpy()).any():
            found = kept["student"][labelled].sigmoid().cpu().numpy() >= self._thresholds
            metrics["student.micro_f1"] = f1_by_label(found.reshape(-1, 1), truth.reshape(-1, 1))[0]
            metrics["student.macro_f1"] = np.nanmean(f1_by_label(found, truth))
        return metrics


def f1_by_label(found: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """NaN for a label that no sample has."""
    from sklearn.metrics import f1_score

    spare = ((0, 0), (0, 1))  # or scikit-learn would take a lone label for two classes
    scores = f1_score(np.pad(truth, spare), np.pad(found, spare), average=None, zero_division=0)[:-1]
    return np.where(truth.any(0), scores, np.nan)


def average_precisions(scores: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each column, what scikit-learn gives, or NaN with no positive. A bootstrap needs it far quicker than that."""
    precisions = np.full(scores.shape[1], np.nan)
    for label, (own, has) in enumerate(zip(np.ascontiguousarray(scores.T), (truth > 0.5).T, strict=True)):
        if len(positives := np.sort(own[has])):
            right, given = (len(each) - each.searchsorted(positives) for each in (positives, np.sort(own)))
            precisions[label] = (right / given).mean()
    return precisions


def mean_average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    precisions = average_precisions(scores, truth)
    return np.nan if np.isnan(precisions).all() else float(np.nanmean(precisions))
