"""Guesses every sample's class from a few labels, from the classes' names, and from its neighbours.

Spreading is that of Zhou et al. 2003, "Learning with Local and Global Consistency". A label of -1 is none.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array, diags_array
from torch import Tensor

_NEIGHBOURS, _PASSED_ON, _ROUNDS = 10, 0.85, 30
_STRENGTHS = (0.5, 0.7, 0.85, 0.95)  # of balancing, where 1 would make the classes even
_LARGEST_SHIFT = 5.0  # of a class's logit
_LEAST_TO_BALANCE = 100  # samples; fewer can't show whether the classes are even
_NAMES_WEIGHT = 1.3  # of all their guesses together, against all the labels
_MEANS_WEIGHT, _MEANS_SCALE = 0.03, 20.0


class Neighbours:
    """Each sample's nearest others, by the mean of its cosines in some centred `spaces`."""

    def __init__(self, spaces: Sequence[Tensor]) -> None:
        from sklearn.neighbors import NearestNeighbors

        self.points = F.normalize(torch.cat([F.normalize(each - each.mean(0)) for each in spaces], 1))
        count = len(self.points)
        gaps, nearest = NearestNeighbors().fit(self.points.numpy()).kneighbors(None, min(_NEIGHBOURS, count - 1))
        weights = (1 - gaps**2 / 2).clip(min=0).astype(np.float32) ** 3
        links = csr_array((weights.ravel(), nearest.ravel(), np.arange(count + 1) * nearest.shape[1]), (count, count))
        links = links + links.T
        scale = diags_array(links.sum(1).clip(min=1e-9) ** -0.5)
        self.nearest, self._links = torch.from_numpy(nearest), scale @ links @ scale

    def spread(self, seeds: Tensor) -> Tensor:
        own = spread = seeds.numpy()
        for _ in range(_ROUNDS):
            spread = _PASSED_ON * (self._links @ spread) + (1 - _PASSED_ON) * own
        return torch.from_numpy(spread).float()


def guessed(
    neighbours: Neighbours, labels: Tensor, classes: int, by_name: Tensor | None = None, balance: bool = True
) -> Tensor:
    """(N, classes) shares that add up to 1. `by_name` are logits. A labelled sample keeps its label."""
    is_labelled, seeds = labels >= 0, torch.zeros(len(labels), classes)
    seeds[is_labelled] = given = F.one_hot(labels[is_labelled], classes).float()
    each = max(len(given), classes) / len(labels)
    if len(given):  # the classes' means decide where no label reaches
        cosines = neighbours.points @ F.normalize(given.T @ neighbours.points[is_labelled]).T
        seeds += each * _MEANS_WEIGHT * (_MEANS_SCALE * cosines).masked_fill(given.sum(0) == 0, -math.inf).softmax(1)
    strength = _strength_for(by_name, neighbours.nearest) if by_name is not None and balance else 0.0
    if by_name is not None:
        odds = _balanced(by_name, strength).softmax(1)
        trust = ((odds[is_labelled].argmax(1) == labels[is_labelled]).sum() + 1) / (len(given) + 1)
        seeds += each * _NAMES_WEIGHT * trust * odds
    shares = _balanced((neighbours.spread(seeds) + 1e-20).log(), strength).softmax(1)
    shares[is_labelled] = given
    return shares


def _strength_for(logits: Tensor, nearest: Tensor) -> float:
    """The balancing under which neighbours agree most, or none unless that is measurably more than without.

    Evening out a skewed set would cut through its large classes, and neighbours would agree less.
    """
    if len(logits) < _LEAST_TO_BALANCE:
        return 0.0
    counts = logits.argmax(1).bincount(minlength=logits.shape[1])
    error = float((0.25 / counts.clamp(min=1)).sum().sqrt()) / len(counts)
    coherences = {0.0: _coherence(logits, nearest) + error}
    coherences |= {strength: _coherence(_balanced(logits, strength), nearest) for strength in _STRENGTHS}
    return max(coherences, key=coherences.__getitem__)


def _balanced(logits: Tensor, strength: float) -> Tensor:
    """Shifted towards even classes by Sinkhorn's iterations, with the classes' totals held loosely."""
    if not strength:
        return logits
    odds, shift = logits.softmax(1), torch.zeros(logits.shape[1])
    for _ in range(50):
        totals = shift.exp() * (odds.T @ (odds @ shift.exp()).reciprocal())
        shift = strength * (shift - (totals / totals.mean()).clamp(min=1e-9).log())
        shift = (shift - shift.mean()).clamp(-_LARGEST_SHIFT, _LARGEST_SHIFT)
    return logits + shift


def _coherence(logits: Tensor, nearest: Tensor) -> float:
    """The mean over the classes of how far beyond chance their samples' neighbours are of the same class."""
    chosen, classes = logits.argmax(1), logits.shape[1]
    counts = chosen.bincount(minlength=classes)
    reach = (counts[chosen] - 1).clamp(1, nearest.shape[1])  # a small class can't fill all the places
    alike = (chosen[nearest] == chosen[:, None]) & (torch.arange(nearest.shape[1]) < reach[:, None])
    agreement, chance = chosen.bincount(alike.sum(1) / reach, classes) / counts.clamp(min=1), counts / len(chosen)
    return float(((agreement - chance) / (1 - chance).clamp(min=1e-9)).mean())
