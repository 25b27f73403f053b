"""How well vectors search: sample by sample, for the metrics, the score and the report alike."""

from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdforge import Outputs, Targets
from kdforge_plugins.evaluators.nearest import nearest

SPEARMAN, RECALL, OVERLAP = "spearman", "recall_at_1", "overlap_at_10"
TOP = 10
_MOST_RANKINGS, _RANKED_AT_ONCE = 2000, 100


class Embedded:
    """Gathers a split's embeddings. Read it only after the last `update`.

    The extra target "pair" is (B, 2): a number that two samples share, and their score, or NaN.
    "repeat" marks a sample that has been there before, and so is no neighbour.
    """

    def __init__(self) -> None:
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        parts = {"student": student.embedding, "teacher": teacher.embedding, "labels": targets.labels}
        for name, part in (parts | {name: targets.extras.get(name) for name in ("pair", "repeat")}).items():
            if part is not None:
                self._parts[name].append(part.detach())

    def _whole(self, name: str) -> Tensor | None:
        return torch.cat(self._parts[name]) if self._parts[name] else None

    @cached_property
    def vectors(self) -> dict[str, Tensor]:
        """By role."""
        return {role: whole.flatten(1) for role in ("student", "teacher") if (whole := self._whole(role)) is not None}

    @cached_property
    def distinct(self) -> Tensor:
        """Their rows."""
        student, repeats = self.vectors["student"], self._whole("repeat")
        return torch.arange(len(student), device=student.device) if repeats is None else (~repeats).nonzero()[:, 0]

    @cached_property
    def labels(self) -> Tensor:
        labels = self._whole("labels")
        return self.distinct.new_full([len(self.vectors["student"])], -1) if labels is None else labels

    @cached_property
    def _labelled(self) -> Tensor:
        return self.distinct[self.labels[self.distinct] >= 0]

    @cached_property
    def _has_kin(self) -> Tensor:
        """For each of `_labelled`, whether there is another of its class to find."""
        _, classes, counts = self.labels[self._labelled].unique(return_inverse=True, return_counts=True)
        return counts[classes] > 1

    @property
    def best_score(self) -> str:
        """The name of the most telling one that these samples can give."""
        return SPEARMAN if self._parts["pair"] else RECALL if self.vectors and self._has_kin.any() else OVERLAP

    def neighbours(self, role: str, width: int | None = None) -> tuple[Tensor, Tensor]:
        """The rows of the queries, and of each one's nearest others."""
        queries, found = nearest(self.vectors[role][self.distinct, :width], TOP)
        return self.distinct[queries], self.distinct[found]

    def scores(self, name: str, role: str, width: int | None = None) -> np.ndarray | None:
        """What `total` takes, or None if that can't be told. `width` keeps only so many of the role's dimensions."""
        if role not in self.vectors or len(self.distinct) < 2:
            return None
        measure = {SPEARMAN: self._pairs, RECALL: self._hits, OVERLAP: self._overlaps}[name]
        scores = measure(role, width)
        return scores.cpu().double().numpy() if scores is not None and len(scores) > 1 else None

    def _overlaps(self, role: str, width: int | None) -> Tensor | None:
        if "teacher" not in self.vectors:
            return None
        return shared_share(self.neighbours(role, width)[1], self.neighbours("teacher")[1])

    def _hits(self, role: str, width: int | None) -> Tensor | None:
        if not self._has_kin.any():
            return None
        labels, (queries, found) = self.labels[self._labelled], nearest(self.vectors[role][self._labelled, :width], 1)
        return (labels[found[:, 0]] == labels[queries])[self._has_kin[queries]]

    def _pairs(self, role: str, width: int | None) -> Tensor | None:
        """A cosine and a given score for each pair whose two samples are both here."""
        if (pairs := self._whole("pair")) is None:
            return None
        rows = pairs[:, 0].argsort(stable=True)
        is_first = pairs[rows[:-1], 0] == pairs[rows[1:], 0]
        first, second, vectors = rows[:-1][is_first], rows[1:][is_first], self.vectors[role][:, :width]
        return torch.stack([F.cosine_similarity(vectors[first], vectors[second]), pairs[first, 1]], 1)

    def mean_average_precision(self, role: str, width: int | None = None) -> float:
        """Of ranking all the other labelled samples. Up to 2,000 are queries."""
        from sklearn.metrics import label_ranking_average_precision_score

        points, labels = F.normalize(self.vectors[role][self._labelled, :width], dim=1), self.labels[self._labelled]
        queries, summed = self._has_kin.nonzero()[:, 0], 0.0
        queries = queries[:: -(-len(queries) // _MOST_RANKINGS)]
        for block in queries.split(_RANKED_AT_ONCE):
            cosines = (points[block] @ points.T).scatter_(1, block[:, None], -2).nan_to_num(-2)
            is_kin = (labels[block, None] == labels).scatter_(1, block[:, None], False)
            summed += len(block) * label_ranking_average_precision_score(is_kin.cpu().numpy(), cosines.cpu().numpy())
        return summed / len(queries)


def shared_share(found: Tensor, wanted: Tensor) -> Tensor:
    """For each query, the share of the rows `wanted`, (Q, k), that were `found`."""
    return (wanted[:, :, None] == found[:, None]).any(2).double().mean(1)


def total(scores: np.ndarray) -> float:
    from scipy.stats import spearmanr

    if scores.ndim == 1:
        return float(scores.mean())
    return float(spearmanr(*scores.T).statistic) if np.ptp(scores, axis=0).all() else 0.0
