"""`kdforge check`: builds everything and tries a step, without writing a run."""

import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kdforge.engine.balance import balance
from kdforge.engine.batch import Batch
from kdforge.engine.plan import Job
from kdforge.engine.preparation import loaded_again
from kdforge.engine.required_outputs import RequiredOutputs
from kdforge.engine.step import Step
from kdforge.recipe.load import load_recipe
from kdforge.recipe.schema import Stage
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.runtime.console import Console, duration
from kdforge.runtime.errors import in_file
from kdforge.runtime.hardware import Hardware
from kdforge.teacher.outputs import why_not_stored
from kdforge.workflows.build import assemble
from kdforge.workflows.execute import store_root
from kdforge.workflows.failures import explained
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge.workflows.run import PathLike
from kdforge.workflows.transforms import apply_transforms

_DEAD_SHARE, _DROWNING_SHARE = 0.001, 0.95


def check(recipe: RecipeLike, data: PathLike | None = None, set: Overrides = ()) -> None:
    resolved = load_recipe(recipe, data, set)
    hardware, console = Hardware(resolved.stages[0].train.precision, resolved.stages[0].train.workers), Console()
    workers, hardware.workers = hardware.workers, 0  # a few batches don't repay starting them
    with in_file(resolved.source), explained(), hardware.in_use(), store_root(resolved, hardware, console) as store:
        job = assemble(resolved, hardware, console, store)
        adaptation = fit_teacher(job, trial=True)
        shapes = {
            key: shape for reads in (*job.stage_reads, job.evaluation_reads) for key, shape in reads.shapes.items()
        }
        console.table(
            ["output", "shape of one sample"], ([key, " x ".join(map(str, shapes[key]))] for key in sorted(shapes))
        )
        (seconds, decoded), stored, epoch = _try_preparing(job), 0, 0
        choices: list[Any] = []
        for number, (stage, reads) in enumerate(zip(resolved.stages, job.stage_reads, strict=True)):
            if len(resolved.stages) > 1:
                console.say(f"Stage {number + 1}")
            apply_transforms(job, number, choices)
            with job.student.training_modules(hardware.device):
                stage_seconds, stage_bytes = _try_stage(job, stage, reads, epoch, workers)
            seconds, stored, epoch = seconds + stage_seconds, stored + stage_bytes, epoch + job.length(stage)[0]
    weights = sum(tensor.numel() * tensor.element_size() for tensor in job.student.state_dict().values())
    machine = f"on this {hardware.device.type} in {hardware.precision}"
    besides = ", besides training the teacher" if adaptation.skipped_training else ""
    console.say(f"Time: about {duration(seconds)} {machine}, from an empty store{besides}.")
    # A checkpoint holds the weights and two moments, and two checkpoints exist while one replaces the other.
    cached = (
        f"{stored / 1e6:,.1f} MB of teacher outputs"
        + f", up to {decoded / 1e6:,.1f} MB of decoded samples" * bool(decoded)
    )
    console.say(f"Disk: {cached}, and about {7 * weights / 1e6:,.0f} MB for the run.")
    console.say("The recipe is ready to run.")


def _typical_rows(job: Job, stage: Stage) -> np.ndarray:
    """A batch with the usual number of labels, and with some even where they are rare."""
    batches = job.order(stage).batches(0)
    labels = job.split.labelled[batches].sum(1)
    return batches[np.abs(labels - max(labels.mean(), 1)).argmin()]


def _try_preparing(job: Job) -> tuple[float, int]:
    """The seconds and bytes that all the samples would take, from the first batch's, which then load as they will."""
    rows = _typical_rows(job, job.recipe.stages[0])
    with tempfile.TemporaryDirectory(prefix="kdforge-", ignore_cleanup_errors=True) as scratch:
        started = time.perf_counter()
        for spec in (spec for split, spec in loaded_again(job) if split is job.split):
            job.split.prepare(rows, spec, Path(scratch), Console(quiet=True), writes=True)
        seconds, size = time.perf_counter() - started, sum(file.stat().st_size for file in Path(scratch).glob("*/*"))
    return seconds * len(job.split) / len(rows), size * len(job.split) // len(rows)


def _try_stage(job: Job, stage: Stage, reads: RequiredOutputs, first_epoch: int, workers: int) -> tuple[float, int]:
    """Print the stage's terms. Returns the seconds and the stored bytes that it would take."""
    rows, loader, feed = _typical_rows(job, stage), job.loader(job.split), job.feed(job.split, reads)
    live_specs, spec = feed.live_specs(), job.student.input_form
    teacher_seconds, teacher = _timed(
        job, lambda: feed.outputs(rows, loader.load_one(rows, live_specs), [len(rows)]), 1
    )
    load_seconds, (inputs,) = _timed(job, lambda: loader.load_one(rows, [spec]), 2)
    load_seconds /= max(workers, 1)
    batch = Batch(inputs, [len(rows)], teacher, job.split.batch_targets(rows, 0).to(job.hardware.device))
    objective, _ = job.objective(stage, job.examples(job.split)[0])
    step = Step(job.student.train(), reads.student, objective, stage.train, job.hardware, job.recipe.seed)
    balance(step, batch, 0, 0)
    _show_terms(job, step, batch)

    step_seconds, _ = _timed(job, lambda: step(batch, 0, stage.train.epochs, 0.0), 3)  # at a rate of 0

    (epochs, steps), val = job.length(stage), len(job.data.val)
    steps += 0 if first_epoch else min(steps, job.recipe.teaching.audition)
    views = job.views_to_store(first_epoch, epochs)
    if reason := why_not_stored(feed.stores, views, job.recipe.teaching.cache_gb):
        job.console.say(f"The teacher will run live: {reason}.")
        views = []
    teacher_samples = (len(views) or epochs) * len(job.split) + (0 if first_epoch else val)
    evaluations = math.ceil(epochs / stage.train.eval_every) * val * (step_seconds / 3 + load_seconds)
    seconds = steps * (step_seconds + load_seconds) + (teacher_samples * teacher_seconds + evaluations) / len(rows)
    return seconds, sum(store.view_bytes for store in feed.stores) * len(views)


def _timed(job: Job, work: Callable[[], Any], tries: int) -> tuple[float, Any]:
    """The best try: the first pick kernels and make the optimiser's state, and on a GPU more go on capturing graphs."""
    device, least = job.hardware.device, math.inf
    for _ in range(tries if device.type == "cpu" else 3 * tries):
        started = time.perf_counter()
        outcome = work()
        torch.get_device_module(device).synchronize()
        least = min(least, time.perf_counter() - started)
    return least, outcome


def _show_terms(job: Job, step: Step, batch: Batch) -> None:
    """Each term's value, and its share of the gradient on the student's weights, with ramps at their largest."""
    terms, weights = step.objective.terms, step.objective.peak_weights()
    values, norms = [], []
    for number, weight in enumerate(weights):
        report, by_parameter = step.gradient_norms(batch, 0, 0, [weight * (n == number) for n in range(len(terms))])
        values.append(float(report[number, 0]))
        norms.append(float(by_parameter.norm()))
    total = sum(filter(math.isfinite, norms)) or 1.0
    table = [
        [
            term.name,
            f"{weight:.3g} (auto)" if term.weight == "auto" else f"{weight:g}",
            f"{value:.4g}",
            f"{norm / total:.1%}",
            _verdict(value + norm, norm / total, len(norms)),
        ]
        for term, weight, value, norm in zip(terms, weights, values, norms, strict=True)
    ]
    job.console.table(["loss", "weight", "value", "share of gradient", ""], table)


def _verdict(number: float, share: float, terms: int) -> str:
    if not math.isfinite(number):
        return "not finite: the run would stop"
    if share < _DEAD_SHARE:
        return "dead: raise its weight, or remove it"
    return "drowns the others: lower its weight" if share > _DROWNING_SHARE and terms > 1 else ""
