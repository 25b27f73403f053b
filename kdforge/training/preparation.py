"""Tells each split which forms it will be asked for again and again, so that it can decode its samples once."""

import math
from typing import Any

from kdforge.parts.data import Split
from kdforge.teacher.feed import present
from kdforge.training.job import Job

_LEAST_PASSES = 2


def prepare_inputs(job: Job) -> None:
    """The student's come first, in case there is no room for all."""
    stages, hardware = job.recipe.stages, job.hardware
    passes = sum(job.length(stage)[1] * job.order(stage).size for stage in stages) / len(job.split)
    evaluations = sum(math.ceil(job.length(stage)[0] / stage.train.eval_every) for stage in stages)
    wanted: list[tuple[Split, Any, float]] = [(job.split, job.student.input_form, passes)]
    for number, frozen in enumerate(job.frozen):
        if any(present(reads.teacher[number]) for reads in job.stage_reads):
            wanted.append((job.split, frozen.model.input_form, min(passes, job.recipe.views or passes)))
    wanted.append((job.data.val, job.student.input_form, evaluations))
    for writes in (True, False):
        for split, form, count in wanted if writes == hardware.is_local_main else ():
            if count >= _LEAST_PASSES:
                split.prepare(form, job.store_root.parent / "kdforge-decoded", job.console, writes)
        hardware.wait_for_all()
