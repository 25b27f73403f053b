"""Builds everything and tries a step, to estimate a run without writing one."""

import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kdforge.engine.balance import balance
from kdforge.engine.batch import Batch
from kdforge.engine.cost import least_seconds
from kdforge.engine.dry_run import build_objective
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.engine.preparation import loaded_again
from kdforge.engine.required_outputs import Examples
from kdforge.engine.step import Step
from kdforge.recipe.load import load_recipe
from kdforge.recipe.schema import Stage
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.runtime.console import Console
from kdforge.runtime.errors import in_file
from kdforge.runtime.files import PathLike
from kdforge.teacher.store import why_not_stored
from kdforge.workflows.build import built, hardware_for
from kdforge.workflows.failures import explained
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge.workflows.transforms import apply_transforms

_COPIES_ON_DISK = 7  # of the weights: the student, and two checkpoints with two moments while one replaces the other


@dataclass(frozen=True)
class TermTrial:
    """`share` is of the gradient on the student's weights, with ramps at their largest."""

    name: str
    weight: float
    is_measured: bool
    value: float
    share: float


@dataclass(frozen=True)
class StageTrial:
    terms: list[TermTrial]
    seconds: float
    stored_bytes: int
    why_live: str


@dataclass(frozen=True)
class Estimate:
    """`shapes` has one sample's shape for each output that is read."""

    shapes: dict[str, tuple[int, ...]]
    stages: list[StageTrial]
    decoding_seconds: float
    decoded_bytes: int
    run_bytes: int
    trains_teacher: bool
    machine: str


def check(recipe: RecipeLike, data: PathLike | None, overrides: Overrides, console: Console) -> Estimate:
    resolved = load_recipe(recipe, data, overrides)
    hardware, stages, choices = hardware_for(resolved), [], list[Any]()
    workers, hardware.workers = hardware.workers, 0  # a few batches don't repay starting them
    with (
        hardware.in_use(),
        built(resolved, hardware, console, trial=True) as (parts, plan, _),
        in_file(resolved.source),
        explained(),
    ):
        trains_teacher = fit_teacher(parts, plan, trial=True).skipped_training
        decoding = _try_preparing(parts, plan)
        for number in range(len(resolved.stages)):
            apply_transforms(resolved, parts, number, choices)
            with parts.student.training_modules(hardware.device):
                stages.append(_try_stage(parts, plan, number, workers))
    shapes = {
        key: shape for each in (*plan.stage_outputs, plan.evaluation_outputs) for key, shape in each.shapes.items()
    }
    weights = sum(tensor.nbytes for tensor in parts.student.state_dict().values())
    machine = f"on this {hardware.device.type} in {hardware.precision}"
    return Estimate(shapes, stages, *decoding, _COPIES_ON_DISK * weights, trains_teacher, machine)


def _typical_rows(plan: Plan, stage: Stage) -> np.ndarray:
    """A batch with the usual number of labels, and with some even where they are rare."""
    batches = plan.schedule(stage).order.batches(0)
    labels = plan.split.labelled[batches].sum(1)
    return batches[np.abs(labels - max(labels.mean(), 1)).argmin()]


def _try_preparing(parts: Parts, plan: Plan) -> tuple[float, int]:
    """The seconds and bytes that all the samples would take, from the first batch's, which then load as they will."""
    rows = _typical_rows(plan, plan.recipe.stages[0])
    with tempfile.TemporaryDirectory(prefix="kdforge-", ignore_cleanup_errors=True) as scratch:
        started = time.perf_counter()
        for spec in (spec for split, spec in loaded_again(parts, plan) if split is plan.split):
            plan.split.prepare(rows, spec, Path(scratch), Console(quiet=True), writes=True)
        seconds, size = time.perf_counter() - started, sum(file.stat().st_size for file in Path(scratch).glob("*/*"))
    return seconds * len(plan.split) / len(rows), size * len(plan.split) // len(rows)


def _try_stage(parts: Parts, plan: Plan, number: int, workers: int) -> StageTrial:
    recipe, split, device, required = plan.recipe, plan.split, parts.hardware.device, plan.stage_outputs[number]
    stage, schedule = recipe.stages[number], plan.schedule(recipe.stages[number])
    rows, loader = _typical_rows(plan, stage), parts.loaders.of(split)
    teacher = plan.teacher_outputs(parts, number)
    specs = teacher.live_specs()
    teacher_seconds, (outputs, _) = least_seconds(
        device, lambda: teacher.for_batch(rows, loader.load_one(rows, specs)), 1
    )
    load_seconds, (inputs,) = least_seconds(device, lambda: loader.load_one(rows, [parts.student.input_form]), 2)
    load_seconds /= max(workers, 1)
    batch = Batch(inputs, [len(rows)], outputs, split.batch_targets(rows, 0).to(device))
    objective, _ = build_objective(stage, Examples(parts, split), schedule.epochs)
    step = Step(parts.student.train(), required.student, objective, stage.train, parts.hardware, recipe.seed)
    balance(step, batch, 0, 0)
    terms = _try_terms(step, batch)
    step_seconds, _ = least_seconds(device, lambda: step(batch, 0, stage.train.epochs, 0.0), 3)  # at a rate of 0

    epochs, val = schedule.epochs, len(parts.data.val)
    steps = schedule.steps + (0 if number else min(schedule.steps, recipe.teaching.audition))
    views = plan.views_to_store(sum(plan.schedule(earlier).epochs for earlier in recipe.stages[:number]), epochs)
    why_live = why_not_stored(teacher.caches, views, parts.teacher.budget_gb)
    stored = 0 if why_live else len(views)
    teacher_samples = (stored or epochs) * len(split) + (0 if number else val)
    evaluations = math.ceil(epochs / stage.train.eval_every) * val * (step_seconds / 3 + load_seconds)
    seconds = steps * (step_seconds + load_seconds) + (teacher_samples * teacher_seconds + evaluations) / len(rows)
    return StageTrial(terms, seconds, sum(cache.view_bytes for cache in teacher.caches) * stored, why_live)


def _try_terms(step: Step, batch: Batch) -> list[TermTrial]:
    terms, weights = step.objective.terms, step.objective.peak_weights()
    values, norms = [], []
    for number, weight in enumerate(weights):
        report, by_parameter = step.gradient_norms(batch, 0, 0, [weight * (n == number) for n in range(len(terms))])
        values.append(float(report[number, 0]))
        norms.append(float(by_parameter.norm()))
    total = sum(filter(math.isfinite, norms)) or 1.0
    return [
        TermTrial(term.name, weight, term.weight == "auto", value, norm / total)
        for term, weight, value, norm in zip(terms, weights, values, norms, strict=True)
    ]
