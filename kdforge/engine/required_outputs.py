"""Learns which outputs a loss or an evaluator reads, by trying it on a few samples."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kdforge.api.data import Split
from kdforge.api.loss import traits_of
from kdforge.api.models import Model
from kdforge.api.outputs import LazyOutputs, Outputs, Targets
from kdforge.api.teacher import Teacher
from kdforge.data.loader import Loader
from kdforge.engine.parts import Parts
from kdforge.runtime.errors import UserError
from kdforge.runtime.tensors import as_float32, count_of
from kdforge.teacher.frozen import FrozenModel

_ROWS = 4


@dataclass
class RequiredOutputs:
    """Keys that were read, each with whether it exists: the student's, and those of each of the teacher's models."""

    student: dict[str, bool] = field(default_factory=dict)
    teacher: list[dict[str, bool]] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


class Examples:
    """Both models' outputs for a few rows, each computed when it is first read, and in evaluation mode.

    Some of the rows are labelled and some not, where the split has both.
    """

    def __init__(self, parts: Parts, split: Split) -> None:
        self._split, self.device, frozen = split, parts.hardware.device, parts.teacher.models
        self.samples, self.has_labels = len(split), bool(split.labelled.any())
        self.facts = parts.data.facts
        self._student: Model = parts.student
        self._teacher = parts.teacher.plugin
        by_label = np.argsort(~split.labelled, kind="stable")
        rows = by_label if len(split) <= _ROWS else np.append(by_label[: _ROWS - 1], by_label[-1])
        specs = [parts.student.input_form, *(each.model.input_form for each in frozen)]
        inputs = Loader(split, self.device, workers=0).load_one(rows, specs)
        self.targets = split.batch_targets(rows, 0).to(self.device)
        self._student_part = cache(partial(_student_part, parts.student, inputs[0]))
        self._model_parts = [cache(partial(_frozen_part, *pair)) for pair in zip(frozen, inputs[1:], strict=True)]

    def labels(self) -> Tensor | None:
        """Of all the samples."""
        return self._split.unmixed().targets(np.arange(self.samples), 0).labels

    def nothing_required(self) -> RequiredOutputs:
        return RequiredOutputs(teacher=[{} for _ in self._model_parts])

    @contextmanager
    def trying(self, factory: object, required: RequiredOutputs) -> Iterator[tuple[Outputs, Outputs]]:
        """Yield outputs that note in `required` what is read. A failure that follows a missing part is blamed on it."""
        absent: list[str] = []

        def noting(fetch: Callable[[str], Tensor | None], keys: dict[str, bool], role: str = "") -> Outputs:
            def read(key: str) -> Tensor | None:
                part = fetch(key)
                keys[key] = part is not None
                if role and part is None:
                    absent.append(self._why_absent(role, key))
                elif role and part is not None:
                    required.shapes[f"{role}.{key}"] = tuple(part.shape[1:])
                return part

            return LazyOutputs(read)

        sources = [noting(*pair) for pair in zip(self._model_parts, required.teacher, strict=True)]
        teacher = self._teacher
        both = {
            "student": noting(self._student_part, required.student, "student"),
            "teacher": noting(lambda key: teacher.output(key, sources) if teacher else None, {}, "teacher"),
        }
        try:
            for declared in traits_of(factory).reads:
                role, _, key = declared.partition(".")
                both[role].get(key)
            yield both["student"], both["teacher"]
        except UserError:
            raise
        except Exception as error:
            extras = {f"targets.extras.{name}": tuple(part.shape[1:]) for name, part in self.targets.extras.items()}
            shapes = ", ".join(f"{key} is {shape}" for key, shape in (required.shapes | extras).items())
            why = absent[-1] if absent else f"failed on a trial batch with {type(error).__name__}: {error} ({shapes})"
            raise UserError(why) from error

    def _why_absent(self, role: str, key: str) -> str:
        name = key.partition(".")[2] or key
        if role == "teacher" and self._teacher is None:
            return f"reads the teacher's {name}, but the recipe has no [teacher]. Add one, or remove this."
        why = (self._teacher if role == "teacher" and self._teacher else self._student).why_missing(key)
        return f'the {role} has no "{name}". {why}'.strip()


class GivenExamples(Examples):
    """On a user's own inputs, which come with no labels. The teacher's answers stand in for those."""

    def __init__(self, student: Model, teacher: Model, inputs: Any, samples: int) -> None:
        self.device, self.samples, self.has_labels = tree_leaves(inputs)[0].device, samples, True
        self._student, self._teacher, self.facts = student, Teacher(teacher), {}
        self._student_part = cache(partial(_student_part, student, inputs))
        self._model_parts = [cache(lambda key: _detached(_student_part(teacher, inputs, key)))]
        rows, answers = torch.arange(count_of(inputs), device=self.device), self._model_parts[0]("prediction")
        logits = self._student_part("logits")
        is_alike = answers is not None and logits is not None and answers.shape == logits.shape
        labels = answers.argmax(1) if answers is not None and is_alike else 0 * rows
        truth: Any = None if answers is None else answers.sigmoid()
        self.targets = Targets(labels=labels, indices=rows % max(samples, 1), truth=truth)

    def labels(self) -> None:
        return None

    def student_has(self, key: str) -> bool:
        return self._student_part(key) is not None


def _detached(part: Tensor | None) -> Tensor | None:
    return None if part is None else part.detach()


def _student_part(student: Model, inputs: Any, key: str) -> Tensor | None:
    with torch.no_grad():
        part = student.eval()(inputs, [key]).get(key)
    return None if part is None else as_float32(part).clone().requires_grad_(part.is_floating_point())


def _frozen_part(frozen: FrozenModel, inputs: Any, key: str) -> Tensor | None:
    part = frozen(inputs, [key]).get(key)
    return None if part is None else as_float32(part)
