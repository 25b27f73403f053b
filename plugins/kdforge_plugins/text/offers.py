"""What `kdforge search` may try on texts."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kdforge import Candidate, CandidateContext
from kdforge_plugins.classify.kinds import LOSSES, kind_in

_TEACHERS = (
    "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/roberta-base",
    "sentence-transformers/all-MiniLM-L12-v2",
)
_STUDENTS = {"sentence-transformers/all-MiniLM-L6-v2": 6, "distilbert/distilbert-base-uncased": 6}  # and their layers
_MOST_STEPS, _BATCH = 4000, 32


def for_texts(context: CandidateContext) -> list[Candidate]:
    """Teachers, students and losses for classifying English texts."""
    if context.task not in ("text_classification", "text_multilabel", "text_regression"):
        return []
    epochs = int(np.clip(math.ceil(_MOST_STEPS * _BATCH / len(context.data.train)), 3, 20))
    labels, teacher = LOSSES[kind_in(context.data.facts)]
    softness = {"temperature": 2} if teacher == "hkd" else {}
    tables: dict[str, Any] = {
        "augment": {"views": 1},
        "train": {"epochs": epochs, "batch_size": _BATCH, "lr": 1e-3, "backbone_lr": 1e-4},
        "loss": {labels: {"weight": 0.5}, teacher: {"weight": 0.5, **softness}},
    }
    hint = {"hint": {"features": ["embedding"], "weight": 1}}
    return [
        *(named("teacher", name) for name in _TEACHERS),
        *(each for name, layers in _STUDENTS.items() for each in shortened(name, layers)),
        Candidate("method", "embedding and class odds", tables | {"loss": tables["loss"] | hint}),
        Candidate("method", "class odds", tables),
    ]


def named(role: Literal["teacher", "student"], name: str) -> Candidate:
    is_local = Path(name).is_dir()
    table = {"use": "transformers_text", "model": Path(name).resolve().as_posix() if is_local else name}
    return Candidate(role, name, table, hub="" if is_local else name)


def shortened(name: str, layers: int) -> list[Candidate]:
    """The student with each number of its first layers."""
    return [
        replace(
            named("student", name).with_options(**({"layers": list(range(1, kept + 1))} if kept < layers else {})),
            variant=f"{kept} layer{'s' * (kept > 1)}",
            work=kept,
        )
        for kept in range(layers, 0, -1)
    ]
