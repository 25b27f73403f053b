from collections.abc import Callable

import numpy as np
from torch import Tensor

from kdforge_plugins.evaluators.each_model import OnValues


class Regression(OnValues):
    """`mae`, the mean absolute error in the numbers' own units, and `r2`, for the student and the teacher.

    With several columns both are means over them, and the report has each one's.
    """

    lower_is_better = ("student.mae", "teacher.mae")

    def measure(self, kept: Tensor, labels: Tensor) -> dict[str, float]:
        outputs, values = kept.cpu().double().numpy(), labels.cpu().double().numpy()
        return {"r2": mean_r2(outputs, values), "mae": _mean(absolute_errors(outputs, values))}


def r2s(outputs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """NaN for a column that doesn't vary."""
    from sklearn.metrics import r2_score

    return _by_column(lambda true, given: r2_score(true, given) if np.ptp(true) else np.nan, outputs, values)


def mean_r2(outputs: np.ndarray, values: np.ndarray) -> float:
    return _mean(r2s(outputs, values))


def absolute_errors(outputs: np.ndarray, values: np.ndarray) -> np.ndarray:
    from sklearn.metrics import mean_absolute_error

    return _by_column(mean_absolute_error, outputs, values)


def _by_column(metric: Callable[..., float], outputs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """On the numbers that are known."""
    columns = zip(values.T, outputs.T, ~np.isnan(values).T, strict=True)
    return np.array(
        [
            metric(true[known], given[known]) if known.any() and np.isfinite(given[known]).all() else np.nan
            for true, given, known in columns
        ]
    )


def _mean(figures: np.ndarray) -> float:
    return np.nan if np.isnan(figures).all() else float(np.nanmean(figures))
