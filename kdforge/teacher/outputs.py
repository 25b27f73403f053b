"""Supplies a teacher's outputs for the batches of one split."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kdforge.api.data import Split
from kdforge.api.models import Model
from kdforge.api.outputs import Keys, LazyOutputs, Outputs, only, present
from kdforge.api.teacher import Teacher
from kdforge.data.loader import Loaders
from kdforge.runtime.console import Console
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.tensors import as_float32
from kdforge.teacher.frozen import FrozenModel
from kdforge.teacher.store import CachedView, OutputCache, why_not_stored


@dataclass(frozen=True)
class FrozenTeacher:
    """A plugin's teacher, or None, with its models frozen. Their outputs may take `budget_gb` under `cache`.

    `cost` is filled in when the teacher is fitted.
    """

    hardware: Hardware
    cache: Path
    plugin: Teacher | None = None
    models: Sequence[FrozenModel] = ()
    budget_gb: float = 0.0
    cost: dict[str, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.plugin is not None

    def number_of(self, model: Model) -> int:
        return [frozen.model for frozen in self.models].index(model)

    def cache_of(self, number: int, split: Split, keys: list[str]) -> OutputCache:
        return OutputCache(self.models[number], split, keys, self.cache / "teacher", self.hardware)


class TeacherOutputs:
    """From the store if the view is there, or else computed live. `keys` has what is read of each model."""

    def __init__(
        self, teacher: FrozenTeacher, split: Split, keys: Sequence[Keys], loaders: Loaders, console: Console
    ) -> None:
        self._teacher, self._keys, self._hardware = teacher, keys, teacher.hardware
        self._loader, self._console = loaders.of(split), console
        self.caches = [teacher.cache_of(number, split, present(each)) for number, each in enumerate(keys)]
        self._planned: set[int] = set()
        self._repeatable = split.repeatable
        self._open: list[CachedView | None] = [None if cache.keys else {} for cache in self.caches]

    def store(self, views: Sequence[int], title: str) -> None:
        """Fill the store with these views, if they fit."""
        if not self._repeatable:
            return
        reason = why_not_stored(self.caches, views, self._teacher.budget_gb)
        if self._hardware.all_reduce_max(np.array([bool(reason)]))[0]:
            self._console.note(f"The teacher runs live: {reason or 'its outputs would fill the disk of a machine'}.")
            return
        self._planned = set(views)
        for cache in self.caches:
            if cache.keys and views:
                cache.ensure(views, self._loader, self._console, title)

    def lacking(self, view: int) -> int:
        """How many samples the teacher would have to run on, to store this view."""
        return max((int(cache.missing(cache.open(view)).sum()) for cache in self.caches if cache.keys), default=0)

    def begin(self, view: int) -> list[Any]:
        """Turn to a view. Returns the input specs of the models that must run live."""
        self._open = [self._opened(cache, view) if cache.keys else {} for cache in self.caches]
        return self.live_specs()

    def _opened(self, cache: OutputCache, view: int) -> CachedView | None:
        if not self._repeatable:
            return None
        if not cache.missing(cached := cache.open(view)).any():
            return cached
        if view not in self._planned:
            return None
        cache.ensure([view], self._loader, self._console, "Teacher")  # cleared or damaged since the fill
        return None if cache.missing(cached := cache.open(view)).any() else cached

    def live_specs(self) -> list[Any]:
        pairs = zip(self.caches, self._open, strict=True)
        return [cache.frozen.model.input_form for cache, cached in pairs if cached is None]

    def for_batch(self, rows: np.ndarray, live_inputs: Sequence[Any], lazily: bool = False) -> tuple[Outputs, Outputs]:
        """For all the `rows`, and for this process's share of them, which `live_inputs` hold.

        `lazily`, a part is gathered only if it is read, so every process must read the same ones.
        """
        (share, counts), live = self._hardware.share_of(rows), iter(live_inputs)
        whole, own = [], []
        for cache, cached, keys in zip(self.caches, self._open, self._keys, strict=True):
            if cached is None:
                parts = cache.frozen(next(live), cache.keys)
                whole.append(self._source(keys, partial(_gathered, self._hardware, parts, counts)))
                own.append(self._source(keys, parts.__getitem__))
            else:
                whole.append(self._source(keys, partial(_read, cached, rows)))
                own.append(self._source(keys, partial(_read, cached, share)))
            for key in () if lazily else cache.keys:
                whole[-1].get(key)
        return self._combined(whole), self._combined(own)

    def _source(self, keys: Keys, fetch: Callable[[str], Tensor]) -> Outputs:
        return only(keys, lambda key: as_float32(self._hardware.place(fetch(key))), "teacher")

    def _combined(self, sources: list[Outputs]) -> Outputs:
        plugin = self._teacher.plugin
        return LazyOutputs(lambda key: plugin.output(key, sources)) if plugin else Outputs()


def stored_models(cache: Path) -> set[str]:
    """The names of those that have some outputs under this folder."""
    names = set()
    for about in cache.glob("teacher/*/about.json"):
        with suppress(OSError, ValueError, KeyError):
            names.add(json.loads(about.read_bytes())["model"])
    return names


def _gathered(hardware: Hardware, parts: Mapping[str, Tensor], counts: Sequence[int], key: str) -> Tensor:
    return hardware.gather(parts[key], counts)


def _read(cached: CachedView, rows: np.ndarray, key: str) -> Tensor:
    return cached[key].read(rows)
