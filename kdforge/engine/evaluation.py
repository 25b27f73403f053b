"""Runs the evaluators over the validation set."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from kdforge.api.data import Split
from kdforge.api.evaluator import Observer
from kdforge.api.outputs import only
from kdforge.data.loader import Request
from kdforge.data.order import in_chunks
from kdforge.engine.plan import Job
from kdforge.engine.step import Reading
from kdforge.recipe.schema import Train
from kdforge.runtime.devices import without_tf32


class Evaluation:
    """The processes share the forward passes, and the first one's evaluators see each sample once."""

    def __init__(self, job: Job, split: Split | None = None, rows: np.ndarray | None = None) -> None:
        """By default on the whole validation set. The teacher's outputs are stored only for a whole split."""
        self._job = job
        settings = job.recipe.stages[-1].train if job.recipe.stages else Train(batch_size=32)
        self._batch_size = min(
            settings.batch_size, (settings.micro_batch or settings.batch_size) * job.hardware.world_size
        )
        title = f"Teacher on the {'validation set' if split is None else 'withheld samples'}"
        self._split = split = job.data.val if split is None else split
        self._rows = np.arange(len(split)) if rows is None else rows
        self._feed = job.feed(split, job.evaluation_reads)
        if rows is None:
            self._feed.store([0], job.recipe.teaching.cache_gb, job.loader(split), title)

    def __call__(self, final: bool = False, observers: Sequence[Observer] = ()) -> dict[str, float]:
        """A `final` evaluation has every evaluator, and runs the student in float32, as it will run once saved."""
        job, hardware, split = self._job, self._job.hardware, self._split
        evaluators = [part.build(job.evaluator_context()) for part in job.recipe.evaluators.values()]
        evaluators = [evaluator for evaluator in evaluators if final or not evaluator.final_only]
        if not (evaluators or observers):
            return {}
        keys, loader = job.evaluation_reads.student, job.loader(split)
        student = Reading(job.student, keys).eval()
        specs = [job.student.input_form, *self._feed.begin(0, loader)]
        batches = in_chunks(self._rows, self._batch_size)
        requests = [Request(hardware.share_of(rows)[0], 0, specs) for rows in batches]
        with torch.no_grad(), without_tf32(), job.console.progress("Evaluating", len(self._rows)) as meter:
            for rows, (inputs, *live) in zip(batches, loader.load(requests), strict=True):
                counts = hardware.share_of(rows)[1]
                with hardware.autocast(not final):
                    local = student(inputs)
                whole = {key: hardware.gather(part, counts) for key, part in local.items()}
                outputs = only(dict.fromkeys(keys) | whole, "student"), self._feed.outputs(rows, live, counts)
                seen = hardware.to_observe(*outputs, split.batch_targets(rows, 0).to(hardware.device))
                for observer in (*evaluators, *observers) if hardware.is_main else ():
                    observer.update(*seen)
                meter.advance(len(rows))

            def compute() -> dict[str, float]:
                metrics = {name: float(value) for each in evaluators for name, value in each.compute().items()}
                return {name: value for name, value in metrics.items() if math.isfinite(value)}

            return hardware.on_main(compute)


def calibrate_student(job: Job) -> dict[str, float]:
    """Fit the student's confidence on the validation set, and change the student by it."""
    calibration = job.task.calibration(job.student, job.data)
    Evaluation(job)(final=True, observers=[calibration])
    metrics = job.hardware.on_main(calibration.compute)
    calibration.apply(metrics)
    return metrics
