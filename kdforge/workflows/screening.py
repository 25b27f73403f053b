"""Tries models on a sample of the training data before any run: how good teachers are, and how fast all of them."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kdforge.api.candidates import Candidate
from kdforge.api.data import Dataset
from kdforge.api.models import Model, ModelContext, Student
from kdforge.api.outputs import LazyOutputs, Outputs
from kdforge.api.task import Task
from kdforge.api.teacher import Teacher
from kdforge.data.loader import Loader
from kdforge.data.order import in_chunks
from kdforge.engine.cost import least_seconds
from kdforge.recipe.build import build_model
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.hub import without_waiting_for_the_network
from kdforge.runtime.tensors import as_float32, concatenated, values_of
from kdforge.teacher.frozen import FrozenModel

_LEAST_SAMPLES, _MOST_SAMPLES = 120, 1000
_TIMED_SAMPLES, _TIMED_BATCH = 16, 32
_WORTH_OF_HALVING = 0.015  # of a score, where a teacher twice as fast gives twice the views


@dataclass
class Screened:
    """A teacher. `speed` is in samples a second. One with a `remark` is out of the running, for that reason."""

    candidate: Candidate
    speed: float = 0.0
    score: float | None = None
    remark: str = ""

    def worth(self, views: float, wanted_views: float) -> float:
        """Its score, less what the views that it has no time for would have given."""
        return (self.score or 0) - _WORTH_OF_HALVING * math.log2(max(wanted_views / views, 1))


class Screen:
    """`samples` is how many the teachers were scored on."""

    def __init__(
        self, task: Task, data: Dataset, hardware: Hardware, console: Console, scratch: Path, plugins: Sequence[Path]
    ) -> None:
        self._task, self._hardware, self._console, self._scratch = task, hardware, console, scratch
        self._split, self.samples = data.train.unmixed(), 0
        self._loader = Loader(self._split, hardware.device, workers=0)
        self._context = ModelContext(
            data.classes, Console(quiet=True), facts=data.facts, train=data.train, device=hardware.device
        )
        self._plugins = plugins

    @classmethod
    @contextmanager
    def open(
        cls,
        task: Task,
        data: Dataset,
        candidates: Sequence[Candidate],
        precision: str,
        console: Console,
        plugins: Sequence[Path] = (),
    ) -> Iterator[Screen]:
        hardware = Hardware(precision, workers=0)
        with (
            without_waiting_for_the_network(next((each.hub for each in candidates if each.hub), ""), console),
            hardware.in_use(),
            tempfile.TemporaryDirectory(prefix="kdforge-", ignore_cleanup_errors=True) as scratch,
        ):
            yield cls(task, data, hardware, console, Path(scratch), plugins)

    def build(self, candidate: Candidate, student_form: Any = None) -> Any:
        context = replace(self._context, student_form=student_form)
        return build_model(candidate.role, candidate.table, context, self._plugins)

    def aim_at(self, teacher: Candidate) -> None:
        """From now on, students are built for this teacher."""
        context = replace(self._context, train=self._split.subset(np.arange(min(len(self._split), _TIMED_SAMPLES))))
        facts = self._task.teacher_for(self.build(teacher), context).own_facts
        self._context = replace(self._context, facts={**self._context.facts, **facts})

    def teachers(
        self,
        candidates: Sequence[Candidate],
        student_form: Any,
        too_slow: Callable[[Screened], bool],
        seconds: float,
        loading_seconds: float = math.inf,
    ) -> list[Screened]:
        """All on the same sample, which is as large as `seconds` allow. Raises a fault if none loads.

        Once one has loaded, and `loading_seconds` have passed, no more are downloaded.
        """
        deadline = time.monotonic() + loading_seconds
        rows, loaded, faults = [], list[tuple[Screened, _Loaded]](), []
        with self._console.progress("Loading teachers", len(candidates), "models") as meter:
            for candidate in candidates:
                if loaded and time.monotonic() > deadline:
                    rows.append(Screened(candidate, remark="no time to try it"))
                    continue
                try:
                    teacher = _Loaded(self.build(candidate, student_form), self._task, self._hardware, self._loader)
                except UserError as fault:
                    faults.append(fault)
                    rows.append(Screened(candidate, remark="not available"))
                else:
                    if not any(row.candidate.name == candidate.name and teacher.is_like(each) for row, each in loaded):
                        rows.append(Screened(candidate, self._teacher_speed(teacher)))
                        loaded.append((rows[-1], teacher))
                meter.advance(1)
        if faults and not loaded:
            raise faults[-1]
        fastest = max((row.speed for row in rows), default=0)
        for row, _ in loaded:
            row.remark = "too slow here" if row.speed < fastest / 2 and too_slow(row) else ""
        if loaded:
            self._score([(row, teacher) for row, teacher in loaded if not row.remark], seconds)
        return rows

    def _score(self, loaded: list[tuple[Screened, _Loaded]], seconds: float) -> None:
        most = int(np.clip(seconds / sum(1 / row.speed for row, _ in loaded), _LEAST_SAMPLES, _MOST_SAMPLES))
        if not len(sample := self._task.screening_rows(self._split, most)):
            return
        self.samples, targets = len(sample), self._split.batch_targets(sample, 0)
        with self._console.progress("Probing teachers", len(sample) * len(loaded)) as meter:
            for row, teacher in loaded:
                self._prepare(teacher.plugin.models, sample)
                started = time.perf_counter()
                outputs = teacher.outputs(sample, meter.advance)
                row.speed = len(sample) / (time.perf_counter() - started)
                row.score = self._task.screening_score(teacher.plugin, outputs, targets)

    def teacher_speed(self, teacher: Teacher) -> float:
        """Samples a second."""
        return self._teacher_speed(_Loaded(teacher, self._task, self._hardware, self._loader))

    def _teacher_speed(self, teacher: _Loaded) -> float:
        rows = self._split.by_size(np.arange(min(len(self._split), self._task.timed_batch or _TIMED_SAMPLES)), 0)
        self._prepare(teacher.plugin.models, rows)
        teacher.outputs(rows[:2])  # which also shows folding the layers that must stay
        for model in teacher.plugin.models:
            model.prepare_frozen(self._hardware.dtype)
        return len(rows) / least_seconds(self._hardware.device, partial(teacher.outputs, rows), 2)[0]

    def student_speed(self, student: Student) -> float:
        """Samples a second, of loading a batch and passing it forward and back."""
        rows, hardware = np.resize(np.arange(len(self._split)), self._task.timed_batch or _TIMED_BATCH), self._hardware
        self._prepare([student], rows)
        student.to(hardware.device).train().requires_grad_(True)
        keys = (*self._task.predicts_from, "embedding")

        def step() -> None:
            with hardware.autocast():
                outputs = student(self._loader.load_one(rows, [student.input_form])[0], keys)
            values_of(next(part for part in map(outputs.get, keys) if part is not None)).float().mean().backward()

        with student.training_modules(hardware.device):
            return len(rows) / least_seconds(hardware.device, step, 3)[0]

    def _prepare(self, models: Sequence[Model], rows: np.ndarray) -> None:
        """A run decodes each sample once, so that is no part of a model's speed."""
        for model in models:
            self._split.prepare(rows, model.input_form, self._scratch, Console(quiet=True), writes=True)


class _Loaded:
    """A teacher that has not been fitted, run as the store would run it."""

    def __init__(self, plugin: Teacher, task: Task, hardware: Hardware, loader: Loader) -> None:
        self.plugin, self._keys, self._loader = plugin, task.screened_outputs(plugin), loader
        self._models = [FrozenModel(model, hardware, {}, None) for model in plugin.models]
        self._specs = [model.input_form for model in plugin.models]

    def is_like(self, other: _Loaded) -> bool:
        return repr(self._specs) == repr(other._specs)

    def outputs(self, rows: np.ndarray, advance: Callable[[int], None] = lambda count: None) -> Outputs:
        chunks: list[list[dict[str, Tensor]]] = [[] for _ in self._models]
        for chunk in in_chunks(rows, self._models[0].block):
            for own, model, inputs in zip(chunks, self._models, self._loader.load_one(chunk, self._specs), strict=True):
                own.append({key: as_float32(part).cpu() for key, part in model(inputs, self._keys).items()})
            advance(len(chunk))
        sources = [
            LazyOutputs({key: concatenated([each[key] for each in own]) for key in own[0]}.get) for own in chunks
        ]
        return LazyOutputs(partial(self.plugin.output, sources=sources))
