"""Applies a stage's transforms: the first process chooses, and everyone else repeats its choice."""

import copy
import json
from functools import partial
from typing import Any

from kdforge.api.transform import TransformContext
from kdforge.artifacts.export.exporting import Exporter
from kdforge.data.loader import sample_batches
from kdforge.engine.parts import Parts
from kdforge.recipe.schema import Recipe
from kdforge.runtime.errors import UserError


def apply_transforms(recipe: Recipe, parts: Parts, stage: int, choices: list[Any]) -> None:
    """`choices` holds what each of the run's transforms has chosen so far, and grows by the new ones."""
    student, hardware = parts.student, parts.hardware
    first = sum(len(earlier.transforms) for earlier in recipe.stages[:stage])
    for number, transform in enumerate(recipe.stages[stage].transforms.values(), first):
        is_new = number == len(choices)
        if is_new:
            choices.append(hardware.on_main(partial(transform.build, student, _context(recipe, parts, trial=False))))
        if not (is_new and hardware.is_main):
            transform.build(student, TransformContext(parts.console, choices[number]))
        hardware.copy_from_main(list(student.to(hardware.device).state_dict().values()))


def try_transforms(recipe: Recipe, parts: Parts) -> None:
    """On a copy, so that one that can't be done is refused before the stages that lead up to it."""
    transforms = [transform for stage in recipe.stages for transform in stage.transforms.values()]
    student = copy.deepcopy(parts.student) if transforms else parts.student
    for transform in transforms:
        chosen = transform.build(student, _context(recipe, parts, trial=True))
        try:
            json.dumps(chosen)
        except TypeError:
            message = "should change the student in place, and return plain values or nothing."
            raise UserError(message, transform.key) from None
        student.to(parts.hardware.device)


def _context(recipe: Recipe, parts: Parts, trial: bool) -> TransformContext:
    batches = partial(sample_batches, parts.data.train, parts.student.input_form, device=parts.hardware.device)
    exporter = Exporter(recipe.task.use, parts.task, parts.data, parts.data.train, parts.console)
    return TransformContext(parts.console, None, trial, batches, parts.cost, exporter.runtime_ms)
