"""What teachers and labels tell about the training samples' classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge import Adaptation, LazyOutputs, Split, Teacher
from kdforge_plugins.classify.teacher import ClassifierTeacher
from kdforge_plugins.classify.zero_shot import ZeroShot

MOST_SAMPLES = 30_000


@dataclass(frozen=True)
class Evidence:
    """Of some training `rows`: each model's features, the labels, and the logits from the classes' names, if any."""

    rows: np.ndarray
    spaces: list[Tensor]
    labels: Tensor
    by_name: Tensor | None

    @classmethod
    def of(cls, members: Sequence[Teacher], adaptation: Adaptation, most: int = MOST_SAMPLES) -> Evidence:
        """On whole samples, and none from a pool. Labelled ones have first call on half of `most`."""
        train = adaptation.data.train
        queue = np.random.default_rng(0).permutation(own_rows(train))
        is_first = train.labelled[queue] & (train.labelled[queue].cumsum() <= most // 2)
        rows = np.sort(queue[np.lexsort([train.labelled[queue], ~is_first])][:most])
        read = partial(output_of, adaptation, train.subset(rows), np.arange(len(rows)))
        guesses = [read(member, "logits") for member in members if isinstance(member, ZeroShot)]
        spaces = [read(member, features_key(member)) for member in members]
        return cls(rows, spaces, train.targets(rows, 0).labels, torch.stack(guesses).mean(0) if guesses else None)


def own_rows(train: Split) -> np.ndarray:
    """Those that came from no pool."""
    pooled = getattr(train, "pooled", None)
    return np.arange(len(train)) if pooled is None else np.flatnonzero(~pooled)


def features_key(teacher: Teacher) -> str:
    return teacher.options.probed_output() if isinstance(teacher, ClassifierTeacher) else "embedding"


def output_of(adaptation: Adaptation, split: Split, rows: np.ndarray, teacher: Teacher, key: str) -> Any:
    return teacher.output(
        key, [LazyOutputs(partial(adaptation.outputs, model, split, rows)) for model in teacher.models]
    )
