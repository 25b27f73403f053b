"""Tells each split what it will be asked for again and again, so that it can decode its samples once."""

import math
from typing import Any

import numpy as np

from kdforge.api.data import Split
from kdforge.api.outputs import present
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan

_LEAST_PASSES = 2


def loaded_again(parts: Parts, plan: Plan) -> list[tuple[Split, Any]]:
    """Splits with input specs. The student's come first, in case there is no room for all."""
    schedules = [(plan.schedule(stage), stage.train.eval_every) for stage in plan.recipe.stages]
    passes = sum(schedule.steps * schedule.order.size for schedule, _ in schedules) / len(plan.split)
    evaluations = sum(math.ceil(schedule.epochs / every) for schedule, every in schedules)
    loads: list[tuple[Split, Any, float]] = [(plan.split, parts.student.input_form, passes)]
    for number, frozen in enumerate(parts.teacher.models):
        if any(present(required.teacher[number]) for required in plan.stage_outputs):
            loads.append((plan.split, frozen.model.input_form, min(passes, plan.recipe.views or passes)))
    loads.append((parts.data.val, parts.student.input_form, evaluations))
    return [(split, spec) for split, spec, count in loads if count >= _LEAST_PASSES]


def prepare_inputs(parts: Parts, plan: Plan) -> None:
    cache = parts.teacher.cache / "kdforge-decoded"
    for writes in (True, False):
        for split, spec in loaded_again(parts, plan) if writes == parts.hardware.is_local_main else ():
            split.prepare(np.arange(len(split)), spec, cache, parts.console, writes)
        parts.hardware.wait_for_all()


def expect_repeated_views(parts: Parts, plan: Plan) -> None:
    if not parts.hardware.workers:  # each worker would keep a copy, and they load ahead of the step anyway
        views, epochs = plan.recipe.views or 0, sum(plan.schedule(stage).epochs for stage in plan.recipe.stages)
        plan.split.expect_again(parts.student.input_form, range(min(views, epochs - views)))
        parts.data.val.expect_again(parts.student.input_form, [0])
