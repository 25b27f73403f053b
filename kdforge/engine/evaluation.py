"""Runs the evaluators over the validation set."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from accelerate.utils import send_to_device

from kdforge.api.data import Split
from kdforge.api.evaluator import Evaluator, Observer
from kdforge.api.outputs import LazyOutputs, Outputs, Targets, only
from kdforge.data.loader import Request
from kdforge.data.order import in_chunks
from kdforge.engine.objective import Given
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.engine.step import SelectOutputs
from kdforge.recipe.schema import Train
from kdforge.runtime.devices import without_tf32
from kdforge.teacher.outputs import TeacherOutputs


class Evaluation:
    """The processes share the forward passes, and the first one's evaluators see each sample once."""

    def __init__(
        self, parts: Parts, plan: Plan, split: Split | None = None, rows: np.ndarray | None = None, name: str = ""
    ) -> None:
        """By default on the whole validation set. The teacher's outputs are stored only for a whole split."""
        self._parts, self._evaluators, self._keys = parts, plan.recipe.evaluators, plan.evaluation_outputs.student
        self._plan, self._may_index = plan, split is None and bool(plan.recipe.stages)
        settings = plan.recipe.stages[-1].train if plan.recipe.stages else Train(batch_size=32)
        most = (settings.micro_batch or settings.batch_size) * parts.hardware.world_size
        name = name or ("validation set" if split is None and not plan.recipe.tuning else "withheld samples")
        self._split = split = parts.data.val if split is None else split
        self._batches = in_chunks(np.arange(len(split)) if rows is None else rows, min(settings.batch_size, most))
        keys = plan.evaluation_outputs.teacher
        self._teacher = TeacherOutputs(parts.teacher, split, keys, parts.loaders, parts.console)
        if rows is None:
            self._teacher.store([0], f"Teacher on the {name}")

    def __call__(self, final: bool = False, observers: Sequence[Observer] = ()) -> dict[str, float]:
        """A `final` evaluation has every evaluator, and runs the student in float32, as it will run once saved."""
        evaluators = [part.build(self._parts.evaluator_context()) for part in self._evaluators.values()]
        evaluators = [evaluator for evaluator in evaluators if final or not evaluator.final_only]
        if not (evaluators or observers):
            return {}
        for evaluator in (each for each in evaluators if each.most_indexed and final and self._may_index):
            self._index(evaluator)

        def compute() -> dict[str, float]:
            metrics = {name: float(value) for each in evaluators for name, value in each.compute().items()}
            return {name: value for name, value in metrics.items() if math.isfinite(value)}

        hardware, specs = self._parts.hardware, self._teacher.begin(0)
        with torch.no_grad(), without_tf32():
            with self._parts.console.progress("Evaluating", sum(map(len, self._batches))) as meter:
                for rows, seen in zip(self._batches, self._observed(specs, final), strict=True):
                    for observer in (*evaluators, *observers) if hardware.is_main else ():
                        observer.update(*seen)
                    meter.advance(len(rows))
            return hardware.on_main(compute)

    def _index(self, evaluator: Evaluator) -> None:
        split, recipe = self._plan.split, replace(self._plan.recipe, evaluators={})
        rows = np.sort(np.random.default_rng(0).permutation(len(split))[: evaluator.most_indexed])
        evaluation = Evaluation(self._parts, replace(self._plan, recipe=recipe), split.subset(rows), name="index")
        evaluation(final=True, observers=[_Indexing(evaluator)])

    def _observed(self, live_specs: list[object], final: bool) -> Iterator[Given]:
        hardware, student = self._parts.hardware, SelectOutputs(self._parts.student, self._keys).eval()
        specs = [self._parts.student.input_form, *live_specs]
        requests = [Request(hardware.share_of(rows)[0], 0, specs) for rows in self._batches]
        loaded = self._parts.loaders.of(self._split).load(requests)
        for rows, (inputs, *live) in zip(self._batches, loaded, strict=True):
            with hardware.autocast(not final):
                own = student(inputs)
            whole = {key: hardware.gather(part, hardware.share_of(rows)[1]) for key, part in own.items()}
            outputs = only(self._keys, whole.get, "student"), self._teacher.for_batch(rows, live)[0]
            yield observable(*outputs, self._split.batch_targets(rows, 0).to(hardware.device), hardware.device)


class _Indexing(Observer):
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._evaluator.index(student, teacher, targets)


def observable(student: Outputs, teacher: Outputs, targets: Targets, device: torch.device) -> Given:
    """Evaluators sum in float64, which Apple's GPUs lack."""
    if device.type != "mps":
        return student, teacher, targets

    def on_cpu(outputs: Outputs) -> Outputs:
        return LazyOutputs(lambda key: send_to_device(outputs.get(key), "cpu"))

    return on_cpu(student), on_cpu(teacher), replace(targets, **send_to_device(vars(targets), "cpu"))


def calibrate_student(parts: Parts, plan: Plan) -> dict[str, float]:
    """Fit the student's confidence on the validation set, and change the student by it."""
    calibration = parts.task.calibration(parts.student, parts.data)
    Evaluation(parts, plan)(final=True, observers=[calibration])
    metrics = parts.hardware.on_main(calibration.compute)
    calibration.apply(metrics)
    return metrics


def fit_facts(parts: Parts, plan: Plan) -> None:
    """Run the task's `fitting`, which needs no teacher, and add what it finds to the data set's facts."""
    if fitting := parts.task.fitting():
        outputs = replace(plan.evaluation_outputs, teacher=[{} for _ in parts.teacher.models])
        alone = replace(plan, recipe=replace(plan.recipe, evaluators={}), evaluation_outputs=outputs)
        Evaluation(parts, alone, plan.split.subset(plan.withheld))(final=True, observers=[fitting])
        parts.data.facts = {**parts.data.facts, **parts.hardware.on_main(fitting.facts)}
