"""Scores sample by sample, and the interval of a difference between two models'."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kdforge.api.evaluator import Observer
from kdforge.api.outputs import Outputs, Targets
from kdforge.api.task import Task


class Scores(Observer):
    def __init__(self, task: Task) -> None:
        self._task = task
        self._batches: dict[str, list[Tensor]] = {"student": [], "teacher": []}

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        for role, outputs in (("student", student), ("teacher", teacher)):
            if (scores := self._task.scores(outputs, targets)) is not None:
                self._batches[role].append(scores.detach())

    def of(self, role: str) -> np.ndarray | None:
        """Those of the samples that can be scored, or None if there are none."""
        scores = torch.cat(self._batches[role] or [torch.zeros(0)]).cpu().double().numpy()
        scores = scores[~np.isnan(scores)]
        return scores if len(scores) else None

    def mean(self, role: str) -> float | None:
        scores = self.of(role)
        return None if scores is None else float(scores.mean())


@dataclass(frozen=True)
class Difference:
    """A mean and its 95% interval."""

    mean: float
    low: float
    high: float


def paired_difference(ours: np.ndarray, theirs: np.ndarray) -> Difference:
    """From scores of (seeds, samples), or of (samples,) for a model that no seed changes. Needs two samples.

    The interval covers both other seeds and other samples: it is that of a two-way analysis of variance with both as
    random effects. With one seed it can cover only other samples.
    """
    from scipy.special import stdtrit

    gaps = np.atleast_2d(ours - theirs)
    (seeds, samples), mean = gaps.shape, float(gaps.mean())
    by_seed, by_sample = gaps.mean(1), gaps.mean(0)
    squares, freedom = seeds * by_sample.var(ddof=1), samples - 1
    if seeds > 1:
        of_seeds = samples * by_seed.var(ddof=1)
        residual = np.square(gaps - by_seed[:, None] - by_sample + mean).sum() / ((seeds - 1) * (samples - 1))
        squares = of_seeds + max(squares - residual, 0)
        freedom = min(freedom, (seeds - 1) * (squares / of_seeds) ** 2) if of_seeds else freedom
    reach = float(stdtrit(freedom, 0.975) * np.sqrt(squares / gaps.size))
    return Difference(mean, mean - reach, mean + reach)


def shown(task: Task, score: float | None, signed: bool = False) -> str:
    digits = 1 if task.score_scale >= 100 else 2
    return "" if score is None else f"{score * task.score_scale:{'+' * signed}.{digits}f}"
