"""Scores sample by sample, and the interval of a difference between two models'."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge.api.evaluator import Observer
from kdforge.api.outputs import Outputs, Targets
from kdforge.api.task import Task
from kdforge.runtime.errors import UserError
from kdforge.runtime.tensors import concatenated

_RESAMPLES, _MANY_SCORES = 1000, 100_000  # past that, a fifth of the resamples, which tell the spread to 5%


class Scores(Observer):
    def __init__(self, task: Task) -> None:
        self._task, self._scorer = task, task.scorer()
        self._batches: dict[str, list[Tensor]] = {"student": [], "teacher": []}

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        if self._scorer:
            self._scorer.update(student, teacher, targets)
            return
        for role, outputs in (("student", student), ("teacher", teacher)):
            if (scores := self._task.scores(outputs, targets)) is not None:
                self._batches[role].append(self._one_each(scores.detach()) if _is_mean(self._task) else scores.detach())

    @staticmethod
    def _one_each(scores: Tensor) -> Tensor:
        if scores.is_nested or scores.numel() != len(scores):
            raise UserError("the task's `scores` gives several numbers a sample, so it needs its own `aggregate`.")
        return scores.flatten()

    def of(self, role: str) -> np.ndarray | None:
        """Those of the samples that can be scored, or None if there are none."""
        if self._scorer:
            return self._scorer.of(role)
        scores = concatenated(self._batches[role] or [torch.zeros(0)]).cpu().double()
        if scores.is_nested:  # a sample with no entries still counts
            return scores.to_padded_tensor(math.nan).numpy()
        scores = scores[~scores.isnan().all(tuple(range(1, scores.ndim)))]
        return scores.numpy() if len(scores) else None

    def total(self, role: str) -> float | None:
        scores = self.of(role)
        total = math.nan if scores is None else float(self._task.aggregate(scores))
        return total if math.isfinite(total) else None


@dataclass(frozen=True)
class Difference:
    """A mean over the seeds, and its 95% interval."""

    mean: float
    low: float
    high: float


def paired_difference(task: Task, scores: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> Difference:
    """From each seed's scores on the same two or more samples. A model that no seed changes has one entry.

    The interval covers both other seeds and other samples: it is that of a two-way analysis of variance with both as
    random effects. With one seed it can cover only other samples. For a score that is no mean, resamples of a paired
    bootstrap take the samples' place.
    """
    from scipy.special import stdtrit

    def gaps_on(rows: np.ndarray | slice) -> np.ndarray:
        return np.subtract(*([task.aggregate(each[rows]) for each in side] for side in (scores, baseline)))

    by_seed, samples = gaps_on(slice(None)), len(scores[0])
    if _is_mean(task):
        gaps, averaged = np.subtract(scores, baseline), samples
    else:
        random, resamples = np.random.default_rng(0), _RESAMPLES // (5 if scores[0].size > _MANY_SCORES else 1)
        gaps = np.column_stack([gaps_on(random.integers(samples, size=samples)) for _ in range(resamples)])
        averaged = 1
        gaps = gaps[:, np.isfinite(gaps).all(0)]
    seeds, mean = len(by_seed), float(by_seed.mean())
    variance, freedom = gaps.mean(0).var(ddof=1) / averaged, samples - 1
    if seeds > 1:
        of_seeds = by_seed.var(ddof=1) / seeds
        residual = (gaps - gaps.mean(0)).var(1, ddof=1).sum() / (seeds - 1) / seeds / averaged
        variance = of_seeds + max(variance - residual, 0)
        freedom = min(freedom, (seeds - 1) * (variance / of_seeds) ** 2) if of_seeds else freedom
    reach = float(stdtrit(freedom, 0.975) * np.sqrt(variance))
    return Difference(mean, mean - reach, mean + reach)


def _is_mean(task: Task) -> bool:
    return type(task).aggregate is Task.aggregate


def shown(task: Task, score: float | None, signed: bool = False) -> str:
    digits = 1 if task.score_scale >= 100 else 2
    return "" if score is None else f"{score * task.score_scale:{'+' * signed}.{digits}f}"


def interval(task: Task, difference: Difference) -> str:
    return f"{shown(task, difference.low, True)} to {shown(task, difference.high, True)}"


def listed(scores: Any) -> Any:
    """For JSON, which has no NaN."""
    return None if scores is None else np.where(np.isnan(scores), np.array(None), scores).tolist()
