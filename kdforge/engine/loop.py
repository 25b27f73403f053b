"""The training loop: load, step, log, evaluate, save."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge.artifacts.folder import RunFolder
from kdforge.data.loader import Request
from kdforge.data.order import view_of
from kdforge.engine import balance
from kdforge.engine.batch import Batch
from kdforge.engine.checkpoints import Tensors
from kdforge.engine.evaluation import Evaluation
from kdforge.engine.loss_meter import LossMeter
from kdforge.engine.optimizer import frozen_modules, rate_factor
from kdforge.engine.plan import Job
from kdforge.engine.step import Step
from kdforge.recipe.schema import Stage
from kdforge.runtime.console import Meter
from kdforge.runtime.devices import without_tf32
from kdforge.runtime.errors import Diverged, Interrupted
from kdforge.runtime.signals import interrupt, signals_held
from kdforge.runtime.tensors import load_state
from kdforge.workflows.transforms import apply_transforms

_CHECKPOINT_GAP_SECONDS = 30  # saving after every short epoch would take longer than the epochs


@dataclass
class Position:
    """Where a run is. Order, views and random numbers all follow from it."""

    stage: int = 0
    stage_epoch: int = 0
    batch: int = 0
    epoch: int = 0
    step: int = 0
    awaits_validation: bool = False
    best_score: float | None = None
    best_epoch: int | None = None
    unlogged: list[list[float]] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)
    log_bytes: int = 0
    weights: dict[str, float] = field(default_factory=dict)
    choices: list[Any] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: {"steps": 0.0, "store": 0.0})

    def next_stage(self) -> Position:
        return Position(
            stage=self.stage + 1, epoch=self.epoch, step=self.step, seconds=self.seconds, choices=self.choices
        )


def train(job: Job, folder: RunFolder, title: str = "Training") -> Position:
    """Run the stages from the folder's checkpoint, or from the start. Leaves the student as it should be saved."""
    saved, tensors = folder.checkpoints.load()
    position = Position(**saved)
    folder.cut_log(position.log_bytes)
    folder.track(job.recipe.trackers)
    if saved:
        job.console.note(f"Continuing from step {position.step}")
    if not job.hardware.workers:  # each worker would keep a copy, and they load ahead of the step anyway
        views, epochs = job.recipe.views or 0, sum(job.length(stage)[0] for stage in job.recipe.stages)
        job.split.expect_again(job.student.input_form, range(min(views, epochs - views)))
        job.data.val.expect_again(job.student.input_form, [0])
    evaluation = Evaluation(job)
    learned = tensors.get("losses", {})
    for number, stage in enumerate(job.recipe.stages):
        if number > position.stage:
            position, tensors = position.next_stage(), {}
        job.hardware.seed(job.recipe.seed, "stage", number)
        apply_transforms(job, number, position.choices)
        if number == position.stage:
            name = f"{title}, stage {number + 1}" if len(job.recipe.stages) > 1 else title
            with _frozen(job, stage) as held, _synchronised(job), job.student.training_modules(job.hardware.device):
                StageRun(job, folder, evaluation, position, held, learned).run(tensors, name)
    return position


@contextmanager
def _frozen(job: Job, stage: Stage) -> Iterator[list[torch.nn.Module]]:
    modules = frozen_modules(job.student, stage.train)
    parameters = [p for module in modules for p in module.parameters(recurse=False) if p.requires_grad]
    for parameter in parameters:
        parameter.requires_grad_(False)
    yield modules
    for parameter in parameters:
        parameter.requires_grad_(True)


@contextmanager
def _synchronised(job: Job) -> Iterator[None]:
    """The batch norms stay the same objects, so they keep their hooks, and are their plain selves again after."""
    modules = job.student.modules() if job.hardware.synchronises_batch_norm else ()
    norms = [(module, type(module), kind) for module in modules if (kind := job.student.synchronised_norm(module))]
    for module, _, kind in norms:
        module.__class__, vars(module)["process_group"] = kind, None
    yield
    for module, own, _ in norms:
        module.__class__ = own
        del module.process_group


class StageRun:
    """One stage, with an optimiser, a schedule and ramps of its own."""

    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        evaluation: Evaluation,
        position: Position,
        held: list[torch.nn.Module],
        learned: dict[str, Tensor],
    ) -> None:
        """`held` are the frozen modules. `learned` carries the losses' parameters from stage to stage."""
        self.job, self.folder, self.evaluation, self.at = job, folder, evaluation, position
        self.held, self.learned = held, learned
        stage, reads = job.recipe.stages[position.stage], job.stage_reads[position.stage]
        epochs, self.steps = job.length(stage)
        self.settings, self.order, self.hardware = replace(stage.train, epochs=epochs), job.order(stage), job.hardware
        objective, _ = job.objective(stage, job.examples(job.split)[0])
        objective.inherit(learned)
        objective.measured = position.weights
        self.step = Step(job.student, reads.student, objective, stage.train, job.hardware, job.recipe.seed)
        self.feed, self.loader = job.feed(job.split, reads), job.loader(job.split)
        self.loss_meter = LossMeter([term.name for term in stage.terms], position.unlogged, job.hardware.precision)
        self.average = _copied(job.student.state_dict()) if stage.train.ema else {}
        self.best: dict[str, Tensor] = {}
        # Some models keep limits that are infinite from the start.
        self.infinite = {name for name, value in job.student.state_dict().items() if value.isinf().any()}
        chooses_apart = stage.train.select and len(job.withheld)  # a run that began in format 1 withholds nothing
        self.selection = Evaluation(job, job.split.subset(job.withheld)) if chooses_apart else None
        self.signals: list[int] = []
        self.saved_at, self.saved_step = time.monotonic(), position.step

    def run(self, checkpoint: Tensors, title: str) -> None:
        job, at, settings = self.job, self.at, self.settings
        if checkpoint:
            self._restore(checkpoint)
        views = job.views_to_store(at.epoch, settings.epochs - at.stage_epoch)
        started = time.monotonic()
        self.feed.store(views, job.recipe.teaching.cache_gb, self.loader, "Teacher on the training set")
        at.seconds["store"] += time.monotonic() - started
        done = min(at.stage_epoch * self.order.steps + at.batch, self.steps)
        with job.console.progress(title, self.steps * self.order.size, done=done * self.order.size) as meter:
            try:
                self._epochs(meter)
            except Interrupted:  # between two epochs, where a signal isn't held
                self._finish_saving()
                raise
        self._finish_saving()
        self.learned |= self.step.objective.state_dict()
        if weights := self.best or self.average:
            load_state(job.student, weights)

    def _epochs(self, meter: Meter) -> None:
        job, at, gap = self.job, self.at, min(self.settings.checkpoint_seconds, _CHECKPOINT_GAP_SECONDS)
        self._validate()  # if the run was stopped during one
        while at.stage_epoch < self.settings.epochs and not self._out_of_patience():
            specs = [job.student.input_form, *self.feed.begin(view_of(at.epoch, job.recipe.views), self.loader)]
            with signals_held(self.signals), without_tf32(benchmark=True):  # every batch has the same shape
                self._epoch(specs, meter)
                self._checkpoint(due=at.stage_epoch == 1 or time.monotonic() - self.saved_at >= gap)
            self._checkpoint(due=False)  # for a signal that came during that one
            self._validate()

    def _epoch(self, specs: list[Any], meter: Meter) -> None:
        job, at, hardware = self.job, self.at, self.hardware
        job.student.train()
        for module in self.held:
            module.training = False  # so that frozen batch norms keep their statistics
        view = view_of(at.epoch, job.recipe.views)
        length = min(self.order.steps, self.steps - at.stage_epoch * self.order.steps)
        batches, clock = self.order.batches(at.epoch)[at.batch : length], time.monotonic()
        requests = [Request(hardware.share_of(rows)[0], view, specs) for rows in batches]
        for rows, (inputs, *live) in zip(batches, self.loader.load(requests), strict=True):
            overdue = time.monotonic() - self.saved_at >= self.settings.checkpoint_seconds
            self._checkpoint(due=overdue and at.batch > 0)
            counts = hardware.share_of(rows)[1]
            targets = job.split.batch_targets(rows, view).to(hardware.device)
            batch = Batch(inputs, counts, self.feed.outputs(rows, live, counts), targets)
            stage_step = at.stage_epoch * self.order.steps + at.batch
            rate = rate_factor(self.settings, stage_step, self.order.steps, self.steps)
            epoch = stage_step / self.order.steps
            if balance.is_due(stage_step):
                balance.balance(self.step, batch, at.step, epoch)
            self.loss_meter.add(at.step + 1, self.step(batch, at.step, epoch, rate))
            self._update_average(stage_step)
            at.step, at.batch = at.step + 1, at.batch + 1
            if at.step % self.settings.log_every == 0 or at.batch == length:
                losses = self.loss_meter.means()
                weights = {f"weight.{name}": weight for name, weight in at.weights.items()}
                self._log(at.epoch + 1, {"lr": rate * self.settings.lr, **losses, **weights})
                meter.detail = f"loss {losses['loss']:.3f}"
            meter.advance(len(rows))
            before, clock = clock, time.monotonic()
            at.seconds["steps"] += clock - before
        at.epoch, at.stage_epoch, at.batch = at.epoch + 1, at.stage_epoch + 1, 0
        at.awaits_validation = True
        # Where batch norm isn't synchronised, the first process's statistics are the student's.
        hardware.copy_from_main([*job.student.buffers(), *self.average.values()])

    def _checkpoint(self, due: bool) -> None:
        """Save if that is due, or save and stop if a signal came. The processes agree on both."""
        received, due = self.hardware.all_reduce_max(np.array([max(self.signals, default=0), due]))
        if received or due:
            self._save()
        if received:
            self.folder.checkpoints.wait()
            interrupt(int(received))

    def _finish_saving(self) -> None:
        if self.saved_step != self.at.step:
            self._save()
        self.folder.checkpoints.wait()

    def _update_average(self, stage_step: int) -> None:
        if not self.settings.ema:
            return
        # A shorter memory at first, or the untrained start would linger in the average.
        decay = min(self.settings.ema, (1 + stage_step) / (10 + stage_step))
        averages, values = [], []
        for name, value in self.job.student.state_dict().items():
            if value.is_floating_point() and name not in self.infinite:
                averages.append(self.average[name])
                values.append(value)
            else:
                self.average[name].copy_(value)
        torch._foreach_lerp_(averages, values, 1 - decay)

    def _validate(self) -> None:
        job, at, settings = self.job, self.at, self.settings
        if not at.awaits_validation:
            return
        stage_over = at.stage_epoch == settings.epochs
        run_over = stage_over and at.stage == len(job.recipe.stages) - 1
        if (run_over and not settings.select) or not (stage_over or at.stage_epoch % settings.eval_every == 0):
            at.awaits_validation = False
            return  # the saved student gets an evaluation of its own
        self._check_weights()
        with swap_weights(job.student, self.average):
            metrics = self.evaluation()
            score = (self.selection() if self.selection else metrics).get(settings.select or "")
            if score is not None and self.selection:
                metrics[f"withheld.{settings.select}"] = score
            if score is not None and self._is_best(score):
                at.best_score, at.best_epoch, self.best = score, at.epoch, _copied(job.student.state_dict())
        at.awaits_validation = False
        if metrics:
            self._log(at.epoch, metrics)
            shown = (f"{name} {value:.4g}" for name, value in metrics.items() if not name.startswith("teacher."))
            job.console.note(f"Epoch {at.epoch}: {', '.join(shown)}")

    def _is_best(self, score: float) -> bool:
        best, higher = self.at.best_score, self.job.higher_is_better[self.settings.select or ""]
        return best is None or (score > best if higher else score < best)

    def _out_of_patience(self) -> bool:
        at, settings = self.at, self.settings
        evaluated = at.batch == 0 and at.stage_epoch % settings.eval_every == 0
        stale = at.epoch - (at.best_epoch or at.epoch)
        if evaluated and stale >= (settings.patience or math.inf):
            self.job.console.note(f"Stopping early: {settings.select} has not improved since epoch {at.best_epoch}")
            return True
        return False

    def _log(self, epoch: int, values: dict[str, float]) -> None:
        stage = {"stage": self.at.stage + 1} if len(self.job.recipe.stages) > 1 else {}
        self.folder.log({"step": self.at.step, "epoch": epoch, **stage, **values})

    def _check_weights(self) -> None:
        self.loss_meter.settle()
        for owner, module in (("the student's", self.job.student), ("a loss's", self.step.objective)):
            state = module.state_dict().items()
            tensors = {name: value for name, value in state if value.is_floating_point() and name not in self.infinite}
            if tensors and not torch.stack([value.sum() for value in tensors.values()]).isfinite().all():
                name = next(name for name, value in tensors.items() if not value.sum().isfinite())
                fault = f"{owner} {name} is not finite at step {self.at.step}, though every loss is."
                raise Diverged(f"{fault} {self.loss_meter.advice}")

    def _save(self) -> None:
        self._check_weights()
        position = replace(self.at, scaler=self.step.scaler.state_dict(), log_bytes=self.folder.log_bytes())
        tensors = {
            "student": self.job.student.state_dict(),
            "losses": self.learned | self.step.objective.state_dict(),
            "optimizer": self.step.optimizer.state_dict(),
            "average": self.average,
            "best": self.best,
        }
        self.folder.checkpoints.save(asdict(position), tensors)
        self.saved_at, self.saved_step = time.monotonic(), self.at.step

    def _restore(self, tensors: Tensors) -> None:
        load_state(self.job.student, tensors["student"])
        self.step.optimizer.load_state_dict(tensors.get("optimizer", {}))
        self.step.scaler.load_state_dict(self.at.scaler)
        self.best = _copied(tensors.get("best", {}))
        for name, value in tensors.get("average", {}).items():
            self.average[name].copy_(value)


def _copied(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.detach().clone() for name, value in state.items()}


@contextmanager
def swap_weights(student: torch.nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    """The student with other weights for a while, if any are given."""
    own = _copied(student.state_dict()) if weights else {}
    try:
        load_state(student, weights, strict=False)
        yield
    finally:
        load_state(student, own, strict=False)
