"""Which samples to label next, and which labels to look at again."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kdforge import Adaptation, Teacher, UserError
from kdforge_plugins.classify.evidence import Evidence
from kdforge_plugins.classify.guessing import Neighbours, guessed
from kdforge_plugins.classify.spreading import Spreading

_MOST_COMPARED = 6000  # samples, each with every other
_LEAST_NEED, _SHARPNESS = 0.1, 2
_FOLDS, _SURE, _FAINT = 5, 0.6, 0.05


def suggestions(teacher: Teacher, adaptation: Adaptation, count: int, named_by: str) -> list[dict[str, Any]]:
    data: Any = adaptation.data
    if not hasattr(data, "id_of"):
        raise UserError("can't take labels from a table, so `suggest` has no use for it.", "data")
    known = teacher.evidence if isinstance(teacher, Spreading) else Evidence.of([teacher], adaptation)
    neighbours, classes = Neighbours(known.spaces), max(len(data.classes), 1)
    balance = not isinstance(teacher, Spreading) or teacher.balance
    guesses = guessed(neighbours, known.labels, classes, known.by_name, balance)
    chosen = most_informative(neighbours, guesses, known.labels, count)
    has_guesses = known.by_name is not None or bool((known.labels >= 0).any())

    def row(at: int, odds: Any, why: str) -> dict[str, Any]:
        source = data.train.sources[known.rows[at]]
        shown = source.shown if named_by == "text" else str(Path(source.name).absolute())
        guess = (data.classes[odds.argmax()], round(float(odds.max()), 2)) if has_guesses else ("", "")
        return {
            "label": "",
            "guess": guess[0],
            "confidence": guess[1],
            "why": why,
            "id": data.id_of(source),
            named_by: shown,
        }

    doubts = doubted(neighbours, known.labels, classes, known.by_name, balance)
    adaptation.console.say(f"There are {len(chosen):,} samples to label, and {len(doubts):,} labels to look at again.")
    return [
        *(row(at, guesses[at], "unlabelled") for at in chosen),
        *(row(at, odds, f"doubted: labelled {data.classes[known.labels[at]]}") for at, odds in doubts.items()),
    ]


def most_informative(neighbours: Neighbours, guesses: Tensor, labels: Tensor, count: int) -> list[int]:
    """Each next one most raises how near the unsure samples are to some label, which is greedy facility location."""
    rows = (labels < 0).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: max(_MOST_COMPARED, count)]]
    points, covered = neighbours.points[rows], torch.zeros(len(rows))
    for some in neighbours.points[labels >= 0].split(_MOST_COMPARED) if (labels >= 0).any() else ():
        covered = covered.maximum((points @ some.T).amax(1).clamp(min=0) ** _SHARPNESS)
    likeness, need = (points @ points.T).clamp_(min=0).pow_(_SHARPNESS), _LEAST_NEED + 1 - guesses[rows].amax(1)
    gains, chosen = need @ (likeness - covered[:, None]).relu_(), []
    for _ in range(min(count, len(rows))):
        best = int(gains.argmax())
        nearer = likeness[best] > covered
        risen = (likeness[nearer].minimum(likeness[best, nearer, None]) - covered[nearer, None]).relu_()
        gains -= need[nearer] @ risen
        gains[best], covered = -torch.inf, covered.maximum(likeness[best])
        chosen.append(int(rows[best]))
    return chosen


def doubted(
    neighbours: Neighbours, labels: Tensor, classes: int, by_name: Tensor | None = None, balance: bool = True
) -> dict[int, Tensor]:
    """The rows whose labels the other labels firmly contradict, with what those give them, the surest first."""
    fold_of, doubts = labels.argsort(stable=True).argsort() % _FOLDS, dict[int, Tensor]()
    for held in ((fold_of == fold) & (labels >= 0) for fold in range(_FOLDS)):
        rest, rows = labels.masked_fill(held, -1), held.nonzero()[:, 0]
        odds = guessed(neighbours, rest, classes, by_name, balance)[rows]
        is_doubted = (odds.amax(1) > _SURE) & (odds[torch.arange(len(rows)), labels[rows]] < _FAINT)
        is_doubted &= torch.isin(labels[rows], rest)  # nothing could speak for a class's only label
        doubts |= dict(zip(rows[is_doubted].tolist(), odds[is_doubted], strict=True))
    return dict(sorted(doubts.items(), key=lambda doubt: -doubt[1].max()))
