"""The parts of a run, and the dry run that tries them together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge.api.data import Dataset, Split
from kdforge.api.evaluator import EvaluatorContext
from kdforge.api.hashes import SampleHashes
from kdforge.api.loss import LossContext, traits_of
from kdforge.api.models import Model, ModelContext, Student, Teacher
from kdforge.api.outputs import Targets
from kdforge.api.panel import Reporter
from kdforge.api.task import Task
from kdforge.artifacts.report.geometry import Geometry
from kdforge.data.loader import Loader, first_sample
from kdforge.data.order import Order, in_chunks, view_of
from kdforge.engine.cost import cost_of
from kdforge.engine.objective import Objective, call, instantiate
from kdforge.engine.optimizer import frozen_modules
from kdforge.engine.parts import Choices
from kdforge.engine.required_outputs import Examples, RequiredOutputs
from kdforge.engine.scores import Scores
from kdforge.recipe.schema import Recipe, Stage
from kdforge.runtime.console import Console
from kdforge.runtime.errors import Problems, UserError, dotted, suggest
from kdforge.runtime.hardware import Hardware
from kdforge.teacher.frozen import FrozenModel
from kdforge.teacher.outputs import OutputCache, TeacherOutputs, present, why_not_stored
from kdforge.user_code.sources import Code

_EXAMPLE_ROWS = 4
_SAMPLE_BATCH = 16
_LEAST_RELATIONAL_BATCH = 32


@dataclass
class Job:
    """The parts of a run, and what the dry run found out about them.

    No batch has the rows that are `withheld`. `code` is what building each role ran, and `inherited` what the models
    had trained on before.
    """

    recipe: Recipe
    hardware: Hardware
    console: Console
    store_root: Path
    data: Dataset
    split: Split
    student: Student
    teacher: Teacher | None = None
    frozen: list[FrozenModel] = field(default_factory=list)
    stage_reads: list[RequiredOutputs] = field(default_factory=list)
    evaluation_reads: RequiredOutputs = field(default_factory=RequiredOutputs)
    higher_is_better: dict[str, bool] = field(default_factory=dict)
    teacher_cost: dict[str, float] = field(default_factory=dict)
    withheld: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    choices: Choices = field(default_factory=Choices)
    code: dict[str, list[Code]] = field(default_factory=dict)
    inherited: SampleHashes | None = None
    may_score: bool = True
    _loaders: dict[int, Loader] = field(default_factory=dict)

    @cached_property
    def task(self) -> Task:
        return self.recipe.task.build(self.data.facts)

    def all_code(self) -> list[Code]:
        return [*self.recipe.plugin_code, *(code for role in self.code.values() for code in role)]

    def loader(self, split: Split) -> Loader:
        if id(split) not in self._loaders:
            self._loaders[id(split)] = Loader(split, self.hardware.device, self.hardware.workers)
        return self._loaders[id(split)]

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()

    def order(self, stage: Stage) -> Order:
        """A stage whose every loss needs labels gets full batches of labelled rows."""
        labelled_only = all(traits_of(term.part.factory).needs_labels for term in stage.terms)
        rows = np.flatnonzero(self.split.labelled) if labelled_only else np.arange(len(self.split))
        rows = np.setdiff1d(rows, self.withheld, assume_unique=True)
        return Order(rows, stage.train.batch_size, self.recipe.seed, self.split.sampling_weights)

    def length(self, stage: Stage) -> tuple[int, int]:
        """The stage's epochs and steps. `max_steps` can cut the last epoch short."""
        per_epoch = self.order(stage).steps
        steps = min(stage.train.epochs * per_epoch, stage.train.max_steps or stage.train.epochs * per_epoch)
        return math.ceil(steps / per_epoch), steps

    def sample(self, model: Model, device: torch.device) -> Any:
        """A batch of one validation sample."""
        return first_sample(self.data.val, model.input_form, device)

    def cost(self, model: Model) -> dict[str, float]:
        return cost_of(model, self.sample(model, self.hardware.device), self.task.predicts_from)

    def model_context(self) -> ModelContext:
        return model_context(self.data, self.console, self.hardware, self.choices)

    def evaluator_context(self) -> EvaluatorContext:
        return EvaluatorContext(self.costs, self.data.facts)

    def sample_batches(self, count: int, device: torch.device) -> Iterator[Any]:
        """Small batches of the student's inputs, from all over the training set, unmixed."""
        split, loader = self.split, Loader(self.split.unmixed(), device, workers=0)
        rows = np.random.default_rng(0).permutation(len(split))[: count * _SAMPLE_BATCH]
        return (loader.load_one(chunk, [self.student.input_form])[0] for chunk in in_chunks(rows, _SAMPLE_BATCH))

    def costs(self) -> dict[str, dict[str, float]]:
        return ({"teacher": self.teacher_cost} if self.teacher_cost else {}) | {"student": self.cost(self.student)}

    def reporters(self) -> list[Reporter]:
        return [Geometry(self.data.val), *self.task.reporters(self.data)] if self.recipe.report else []

    def views_to_store(self, first_epoch: int, epochs: int) -> list[int]:
        cache, views = self.recipe.teaching.cache, self.recipe.views
        wanted = bool(views) if cache is None else cache
        return sorted({view_of(epoch, views) for epoch in range(first_epoch, first_epoch + epochs)}) if wanted else []

    def frozen_of(self, model: Model) -> FrozenModel:
        return next(frozen for frozen in self.frozen if frozen.model is model)

    def stored(self, frozen: FrozenModel, split: Split, keys: list[str]) -> OutputCache:
        return OutputCache(frozen, split, keys, self.store_root, self.hardware)

    def feed(self, split: Split, reads: RequiredOutputs) -> TeacherOutputs:
        stores = [
            self.stored(frozen, split, present(keys)) for frozen, keys in zip(self.frozen, reads.teacher, strict=True)
        ]
        return TeacherOutputs(self.teacher, stores, reads.teacher, self.hardware, self.console)

    def keys_worth_storing(self, frozen: FrozenModel, split: Split) -> list[str]:
        """What training or evaluation will read of a model on view 0 of this split, if that fits the store."""
        if split is not self.split and split is not self.data.val:
            return []
        reads = self.stage_reads[0] if split is self.split else self.evaluation_reads
        keys = present(reads.teacher[self.frozen.index(frozen)])
        too_large = bool(why_not_stored([self.stored(frozen, split, keys)], [0], self.recipe.teaching.cache_gb))
        return [] if self.hardware.all_reduce_max(np.array([too_large]))[0] else keys

    def examples(self, split: Split) -> tuple[Examples, Targets]:
        """A few rows, some labelled and some not where the split has both."""
        by_label = np.argsort(~split.labelled, kind="stable")
        rows = by_label if len(split) <= _EXAMPLE_ROWS else np.append(by_label[: _EXAMPLE_ROWS - 1], by_label[-1])
        models = [self.student, *(frozen.model for frozen in self.frozen)]
        if unfit := [model.name for model in models if not isinstance(model.input_form, split.form_type)]:
            raise UserError(f'"{self.recipe.data.use}" gives another kind of sample than {unfit[0]} takes.', "data.use")
        specs = [model.input_form for model in models]
        inputs = Loader(split, self.hardware.device, workers=0).load_one(rows, specs)
        targets = split.batch_targets(rows, 0).to(self.hardware.device)
        return Examples(self.student, self.teacher, self.frozen, inputs), targets

    def objective(
        self, stage: Stage, examples: Examples, trial: Targets | None = None
    ) -> tuple[Objective, RequiredOutputs]:
        """Build a stage's losses. With `trial`, also run each once: such an objective is fit only to be thrown away."""
        problems, reads, losses = Problems(), examples.new_reads(), []
        labels = self.split.unmixed().targets(np.arange(len(self.split)), 0).labels
        for term in stage.terms:
            with problems.under(term.part.key), examples.trying(term.part.factory, reads) as (student, teacher):
                if traits_of(term.part.factory).needs_labels and not self.split.labelled.any():
                    raise UserError("needs labels, but no training sample has one. Remove it, or label some samples.")
                loss = instantiate(replace(term.part, key=""), LossContext(student, teacher, len(self.split), labels))
                losses.append(loss.to(self.hardware.device) if isinstance(loss, torch.nn.Module) else loss)
                if trial:
                    value = call(loss, student, teacher, trial, {name: ramp.start for name, ramp in term.ramps.items()})
                    if not (isinstance(value, Tensor) and value.ndim == 0):
                        raise UserError("should return one number, as a tensor with no dimensions.")
        problems.raise_any()
        return Objective(stage.terms, losses, self.length(stage)[0]), reads

    def dry_run(self) -> None:
        problems = Problems()
        if self.recipe.stages:
            examples, targets = self.examples(self.split)
        for stage in self.recipe.stages:
            with problems.under():
                self.stage_reads.append(self.objective(stage, examples, targets)[1])
        examples, targets = self.examples(self.data.val)
        self.evaluation_reads = examples.new_reads()
        for part in self.recipe.evaluators.values():
            with (
                problems.under(part.key),
                examples.trying(part.factory, self.evaluation_reads) as outputs,
                torch.no_grad(),
            ):
                evaluator = replace(part, key="").build(self.evaluator_context())
                evaluator.update(*self.hardware.to_observe(*outputs, targets))
                names = () if evaluator.final_only else evaluator.compute()
                self.higher_is_better |= {name: name not in evaluator.lower_is_better for name in names}
        for observer in (Scores(self.task), *self.reporters()):
            with problems.under(), examples.trying(observer, self.evaluation_reads) as outputs, torch.no_grad():
                observer.update(*self.hardware.to_observe(*outputs, targets))
        if self.recipe.calibrate:
            with problems.under("calibrate"):
                self.task.calibration(self.student, self.data)
        for number, stage in enumerate(self.recipe.stages):
            with problems.under(dotted("stage", number) if len(self.recipe.stages) > 1 else "train"):
                self._check_stage(stage)
        problems.raise_any()

    def _check_stage(self, stage: Stage) -> None:
        frozen_modules(self.student, stage.train)
        if (select := stage.train.select) and select not in self.higher_is_better:
            raise UserError(
                f"no evaluator gives this metric every epoch. {suggest(select, self.higher_is_better)}", "select"
            )
        order = self.order(stage)
        if len(order.rows) and order.size < max(2, self.hardware.world_size):
            raise UserError(
                f"a batch holds {order.size} samples here, but it needs two or more, and one for each of "
                f"{self.hardware.world_size} processes.",
                "batch_size",
            )
        relational = [
            term.name for term in stage.terms if traits_of(term.part.factory).is_relational(term.part.options)
        ]
        if relational and order.size < _LEAST_RELATIONAL_BATCH:
            self.console.warn(
                f"{', '.join(relational)} would see only {order.size} samples a batch, and relations need "
                f"{_LEAST_RELATIONAL_BATCH} or more. Raise train.batch_size; train.micro_batch keeps the memory small."
            )

    def following(self, recipe: Recipe, **changes: Any) -> Job:
        """The same parts, but for `changes`, under another recipe."""
        job = replace(self, recipe=recipe, stage_reads=[], higher_is_better={}, **changes)
        job.dry_run()
        return job

    def supervising(self, model: Student, split: Split, recipe: Recipe) -> Job:
        """A job that trains `model` with no teacher, on the same machine, and shows nothing but its progress."""
        recipe = replace(recipe, views=None, teacher=None, evaluators={}, report=False, trackers=(), calibrate=False)
        alone: dict[str, Any] = {"teacher": None, "frozen": [], "teacher_cost": {}, "withheld": self.withheld[:0]}
        return self.following(recipe, split=split, student=model, **alone)


def model_context(data: Dataset, console: Console, hardware: Hardware, choices: Choices) -> ModelContext:
    return ModelContext(
        data.classes, console, facts=data.facts, train=data.train, device=hardware.device, choose=choices.choose
    )
