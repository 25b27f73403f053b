"""Lets a data set draw more samples from a pool, by the teacher's embeddings."""

import copy
from collections.abc import Callable
from contextlib import closing
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from kdforge.api.data import PoolContext, Split
from kdforge.data.loader import Loader
from kdforge.engine.parts import Parts
from kdforge.runtime.errors import UserError, under
from kdforge.teacher.frozen import FrozenModel
from kdforge.teacher.store import OutputCache


def draw_from_pool(parts: Parts, choose: Callable[[str, Callable[[], Any]], Any], trial: bool) -> None:
    hardware, first = parts.hardware, parts.teacher.models[0]

    @cache
    def frozen() -> FrozenModel:
        """A copy, since the teacher itself may yet be fine-tuned."""
        model = FrozenModel(copy.deepcopy(first.model), hardware, first.code, first.most_at_once)
        model.finalise()
        return model

    def embed(split: Split) -> Tensor:
        stored = OutputCache(frozen(), split, ["embedding"], parts.teacher.cache / "teacher", hardware)
        if not stored.layouts:
            raise UserError("is searched by the teacher's embedding, and this teacher has none.", "pool")
        with closing(Loader(split, hardware.device, hardware.workers)) as loader:
            stored.ensure([0], loader, parts.console, "Teacher, to search the pool")
        return stored.open(0)["embedding"].read(np.arange(len(split))).float()

    with under("data"):
        parts.data.draw_from_pool(PoolContext(embed, choose, trial))
