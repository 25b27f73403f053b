"""Measures teachers by a probe on a sample of the training data, and models' speeds on this machine."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device

from kdforge import Console, ModelContext, Split, UserError
from kdforge_plugins.classify.probe import held_out_hits
from kdforge_plugins.classify.sampling import outputs_on, sample_by_class
from kdforge_plugins.vision.classify.candidates import Candidate

_SECONDS = 75  # for all the teachers' passes over the sample
_LEAST_SAMPLES, _MOST_SAMPLES, _LEAST_IN_CLASS = 120, 1000, 8
_TIMED_SAMPLES, _TIMED_BATCH = 16, 32
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Screened:
    """`speed` is in samples a second. Without a `score`, `remark` says why there is none."""

    candidate: Candidate
    size: tuple[int, int] | None = None
    speed: float = 0.0
    score: float | None = None
    remark: str = ""


class Screen:
    def __init__(self, split: Split, context: ModelContext, precision: str, scratch: Path) -> None:
        self._split, self._context, self._dtype = split.unmixed(), context, _DTYPES[precision]
        self._scratch, self.samples = scratch, 0

    def teachers(self, candidates: list[Candidate], too_slow: Callable[[float], bool]) -> list[Screened]:
        """All on the same sample, which is as large as their speeds allow. Raises a fault if none loads."""
        rows, teachers, faults = [], {}, []
        with self._context.console.progress("Loading teachers", len(candidates), "models") as meter:
            for candidate in candidates:
                try:
                    teacher = candidate.build("teacher", self._context)
                except UserError as fault:
                    faults.append(fault)
                    rows.append(Screened(candidate, remark="not available"))
                else:
                    model = teacher.models[0].to(self._context.device)
                    if not any(
                        (row.candidate.name, row.size) == (candidate.name, model.input_form.size) for row in rows
                    ):
                        rows.append(Screened(candidate, model.input_form.size, self._teacher_speed(teacher)))
                        teachers[len(rows) - 1] = teacher
                meter.advance(1)
        if not teachers:
            raise faults[-1]
        fastest = max(row.speed for row in rows)
        for number in list(teachers):
            if rows[number].speed < fastest / 2 and too_slow(rows[number].speed):
                rows[number].remark = "too slow here"
                del teachers[number]
        self._score([(rows[number], teacher) for number, teacher in teachers.items()])
        return rows

    def _score(self, screened: list[tuple[Screened, Any]]) -> None:
        most = int(np.clip(_SECONDS / sum(1 / row.speed for row, _ in screened), _LEAST_SAMPLES, _MOST_SAMPLES))
        sample, labels = sample_by_class(self._split, most, _LEAST_IN_CLASS)
        if len(sample) < _LEAST_IN_CLASS:
            return
        self.samples, (classes, labels) = len(sample), labels.unique(return_inverse=True)
        with self._context.console.progress("Probing teachers", len(sample) * len(screened)) as meter:
            for row, teacher in screened:
                self._prepare(teacher.models[0], sample)
                started = time.perf_counter()
                embeddings = self._probed(teacher, sample, meter.advance)
                row.speed = len(sample) / (time.perf_counter() - started)
                if embeddings.isfinite().all():
                    row.score = float(held_out_hits(embeddings, labels, len(classes), folds=4).mean())

    def _teacher_speed(self, teacher: Any) -> float:
        rows = np.arange(min(len(self._split), _TIMED_SAMPLES))
        self._prepare(teacher.models[0], rows)
        self._probed(teacher, rows[:2])  # which also shows folding the layers that must stay
        teacher.models[0].prepare_frozen(self._dtype)
        return len(rows) / _least_seconds(lambda: self._probed(teacher, rows), 2)

    def _probed(self, teacher: Any, rows: np.ndarray, *advance: Callable[[int], None]) -> torch.Tensor:
        with self._autocast():
            keys = [teacher.options.probed_output()]
            return outputs_on(teacher.models[0], self._split, rows, keys, self._context.device, *advance)[0]

    def student_speed(self, student: Any) -> float:
        """Of loading a batch and passing it forward and back."""
        rows, device = np.resize(np.arange(len(self._split)), _TIMED_BATCH), self._context.device
        self._prepare(student, rows)
        student.to(device).train().requires_grad_(True)

        def step() -> None:
            (inputs,) = self._split.inputs(rows, 0, [student.input_form])
            with self._autocast():
                total = student(send_to_device(inputs, device), ["embedding"]).embedding.float().mean()
            total.backward()
            total.item()  # waits for a GPU

        with student.training_modules(device):
            return len(rows) / _least_seconds(step, 4)

    def _prepare(self, model: Any, rows: np.ndarray) -> None:
        """A run decodes each sample once, so that is no part of a model's speed."""
        self._split.prepare(rows, model.input_form, self._scratch, Console(quiet=True), writes=True)

    def _autocast(self) -> AbstractContextManager[Any]:
        reduced = self._dtype != torch.float32
        return torch.autocast(self._context.device.type, self._dtype if reduced else None, enabled=reduced)


def _least_seconds(work: Callable[[], object], tries: int) -> float:
    least = math.inf
    for _ in range(tries):
        started = time.perf_counter()
        work()
        least = min(least, time.perf_counter() - started)
    return least
