"""Applies a stage's transforms: the first process chooses, and everyone else repeats its choice."""

import copy
import json
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from kdforge.api.models import Student
from kdforge.api.transform import TransformContext
from kdforge.artifacts.export.exporting import runtime_ms
from kdforge.recipe.schema import Part
from kdforge.runtime.errors import UserError

if TYPE_CHECKING:
    from kdforge.engine.plan import Job


def transforms_of(job: Job, stages: int) -> list[Part]:
    return [part for stage in job.recipe.stages[:stages] for part in stage.transforms.values()]


def apply_transforms(job: Job, stage: int, choices: list[Any]) -> None:
    """`choices` holds what each of the run's transforms has chosen so far, and grows by the new ones."""
    hardware, first = job.hardware, len(transforms_of(job, stage))
    for number, part in enumerate(job.recipe.stages[stage].transforms.values(), first):
        is_new = number == len(choices)
        if is_new:
            choices.append(hardware.on_main(partial(part.build, job.student, _context(job, trial=False))))
        if not (is_new and hardware.is_main):
            part.build(job.student, TransformContext(job.console, choices[number]))
        hardware.copy_from_main(list(job.student.to(hardware.device).state_dict().values()))


def try_transforms(job: Job) -> None:
    """On a copy, so that one that can't be done is refused before the stages that lead up to it."""
    parts = transforms_of(job, len(job.recipe.stages))
    student: Student = copy.deepcopy(job.student) if parts else job.student
    for part in parts:
        chosen = part.build(student, _context(job, trial=True))
        try:
            json.dumps(chosen)
        except TypeError:
            raise UserError(
                "should change the student in place, and return plain values or nothing.", part.key
            ) from None
        student.to(job.hardware.device)


def _context(job: Job, trial: bool) -> TransformContext:
    def batches(count: int) -> Iterator[Any]:
        return job.sample_batches(count, job.hardware.device)

    return TransformContext(job.console, None, trial, batches, job.cost, partial(runtime_ms, job))
