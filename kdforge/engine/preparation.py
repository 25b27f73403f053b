"""Tells each split which forms it will be asked for again and again, so that it can decode its samples once."""

import math
from typing import Any

import numpy as np

from kdforge.api.data import Split
from kdforge.engine.plan import Job
from kdforge.teacher.outputs import present

_LEAST_PASSES = 2


def loaded_again(job: Job) -> list[tuple[Split, Any]]:
    """Splits with forms. The student's come first, in case there is no room for all."""
    stages = job.recipe.stages
    passes = sum(job.length(stage)[1] * job.order(stage).size for stage in stages) / len(job.split)
    evaluations = sum(math.ceil(job.length(stage)[0] / stage.train.eval_every) for stage in stages)
    loads: list[tuple[Split, Any, float]] = [(job.split, job.student.input_form, passes)]
    for number, frozen in enumerate(job.frozen):
        if any(present(reads.teacher[number]) for reads in job.stage_reads):
            loads.append((job.split, frozen.model.input_form, min(passes, job.recipe.views or passes)))
    loads.append((job.data.val, job.student.input_form, evaluations))
    return [(split, spec) for split, spec, count in loads if count >= _LEAST_PASSES]


def prepare_inputs(job: Job) -> None:
    cache = job.store_root.parent / "kdforge-decoded"
    for writes in (True, False):
        for split, spec in loaded_again(job) if writes == job.hardware.is_local_main else ():
            split.prepare(np.arange(len(split)), spec, cache, job.console, writes)
        job.hardware.wait_for_all()
