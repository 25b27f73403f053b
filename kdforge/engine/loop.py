"""The training loop: load, step, log, save, validate."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from kdforge.data.loader import Request
from kdforge.data.order import view_of
from kdforge.engine import balance
from kdforge.engine.batch import Batch, batch_of
from kdforge.engine.checkpoints import Checkpoints
from kdforge.engine.dry_run import build_objective
from kdforge.engine.evaluation import Evaluation
from kdforge.engine.optimizer import rate_factor
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.engine.preparation import expect_repeated_views
from kdforge.engine.required_outputs import Examples
from kdforge.engine.stage_setup import set_up_for_stage
from kdforge.engine.stage_state import Position, StageState
from kdforge.engine.step import Step
from kdforge.engine.validation import Validation
from kdforge.runtime.console import Meter
from kdforge.runtime.devices import without_tf32
from kdforge.runtime.errors import Interrupted
from kdforge.runtime.signals import signals_held

_CHECKPOINT_GAP_SECONDS = 30  # saving after every short epoch would take longer than the epochs

Transform = Callable[[int, list[Any]], None]
"""Changes the student at the start of a stage, given its number and what the transforms have chosen so far."""


def train(
    parts: Parts, plan: Plan, checkpoints: Checkpoints, title: str = "Training", transform: Transform | None = None
) -> Position:
    """Run the stages from the last checkpoint, or from the start. Leaves the student as it should be saved."""
    recipe, hardware, (saved, tensors) = plan.recipe, parts.hardware, checkpoints.load()
    at, learned = Position(**saved), tensors.get("losses", {})
    checkpoints.log.start(at.log_bytes, recipe.trackers)
    if saved:
        parts.console.note(f"Continuing from step {at.step}")
    expect_repeated_views(parts, plan)
    evaluation = Evaluation(parts, plan)
    for number, stage in enumerate(recipe.stages):
        if number > at.stage:
            at, tensors = at.next_stage(), {}
        hardware.seed(recipe.seed, "stage", number)
        if transform:
            transform(number, at.choices)
        if number < at.stage:
            continue
        with set_up_for_stage(parts.student, stage.train, hardware) as frozen:
            objective, _ = build_objective(stage, Examples(parts, plan.split), plan.schedule(stage).epochs)
            step = Step(
                parts.student, plan.stage_outputs[number].student, objective, stage.train, hardware, recipe.seed
            )
            state = StageState(step, at, learned, checkpoints)
            if tensors:
                state.restore(tensors)
            name = f"{title}, stage {number + 1}" if len(recipe.stages) > 1 else title
            StageRun(parts, plan, state, Validation(parts, plan, state, evaluation), frozen).run(name)
    return at


class StageRun:
    """One stage, with an optimiser, a schedule and ramps of its own."""

    def __init__(
        self, parts: Parts, plan: Plan, state: StageState, validation: Validation, frozen: list[nn.Module]
    ) -> None:
        self.parts, self.plan, self.state, self.validation, self.frozen = parts, plan, state, validation, frozen
        self.at, self.settings = state.at, state.step.settings
        self.schedule = plan.schedule(plan.recipe.stages[self.at.stage])
        self.order = self.schedule.order
        self.teacher = plan.teacher_outputs(parts, self.at.stage)

    def run(self, title: str) -> None:
        at, steps, size, started = self.at, self.schedule.steps, self.order.size, time.monotonic()
        views = self.plan.views_to_store(at.epoch, self.schedule.epochs - at.stage_epoch)
        self.teacher.store(views, "Teacher on the training set")
        at.seconds["store"] += time.monotonic() - started
        with self.parts.console.progress(title, steps * size, done=min(self._stage_step, steps) * size) as meter:
            try:
                self._epochs(meter)
            except Interrupted:  # between two epochs, where a signal isn't held
                self.state.save_and_wait()
                raise
        self.state.finish()

    def _epochs(self, meter: Meter) -> None:
        at, state, gap = self.at, self.state, min(self.settings.checkpoint_seconds, _CHECKPOINT_GAP_SECONDS)
        self._log(at.epoch, self.validation.run_if_due())  # if the run was stopped during one
        while at.stage_epoch < self.schedule.epochs and not self.validation.is_out_of_patience():
            view = view_of(at.epoch, self.plan.recipe.views)
            batches = self._batches(view, self.teacher.begin(view))
            with signals_held(state.signals), without_tf32(benchmark=True):  # every batch has the same shape
                self._epoch(batches, meter)
                state.save_if_older_than(0 if at.stage_epoch == 1 else gap)
            state.save_if_older_than(math.inf)  # for a signal that came during that one
            self._log(at.epoch, self.validation.run_if_due())

    def _epoch(self, batches: Iterator[Batch], meter: Meter) -> None:
        at, state, clock = self.at, self.state, time.monotonic()
        self.parts.student.train()
        for module in self.frozen:
            module.training = False  # so that frozen batch norms keep their statistics
        for batch in batches:
            state.save_if_older_than(self.settings.checkpoint_seconds if at.batch else math.inf)
            rate = self._step(batch)
            if at.step % self.settings.log_every == 0 or at.batch == self._epoch_steps:
                losses, weights = state.losses.means(), {f"weight.{name}": value for name, value in at.weights.items()}
                self._log(at.epoch + 1, {"lr": rate * self.settings.lr, **losses, **weights})
                meter.detail = f"loss {losses['loss']:.3f}"
            meter.advance(self.order.size)
            before, clock = clock, time.monotonic()
            at.seconds["steps"] += clock - before
        at.epoch, at.stage_epoch, at.batch, at.awaits_validation = at.epoch + 1, at.stage_epoch + 1, 0, True
        # Where batch norm isn't synchronised, the first process's statistics are the student's.
        self.parts.hardware.copy_from_main([*self.parts.student.buffers(), *state.average.values()])

    def _step(self, batch: Batch) -> float:
        """Returns the share of the peak rate that it took."""
        at, state, number = self.at, self.state, self._stage_step
        rate = rate_factor(self.settings, number, self.order.steps, self.schedule.steps)
        epoch = number / self.order.steps
        if balance.is_due(number):
            balance.balance(state.step, batch, at.step, epoch)
        state.losses.add(at.step + 1, state.step(batch, at.step, epoch, rate))
        state.update_average(number)
        at.step, at.batch = at.step + 1, at.batch + 1
        return rate

    def _batches(self, view: int, live_specs: list[Any]) -> Iterator[Batch]:
        """Those that are left of this epoch."""
        hardware, split, specs = self.parts.hardware, self.plan.split, [self.parts.student.input_form, *live_specs]
        batches = self.order.batches(self.at.epoch)[self.at.batch : self._epoch_steps]
        requests = [Request(hardware.share_of(rows)[0], view, specs) for rows in batches]
        for rows, loaded in zip(batches, self.parts.loaders.of(split).load(requests), strict=True):
            yield batch_of(split, rows, view, loaded, self.teacher, hardware)

    @property
    def _stage_step(self) -> int:
        return self.at.stage_epoch * self.order.steps + self.at.batch

    @property
    def _epoch_steps(self) -> int:
        return min(self.order.steps, self.schedule.steps - self.at.stage_epoch * self.order.steps)

    def _log(self, epoch: int, values: dict[str, float]) -> None:
        stage = {"stage": self.at.stage + 1} if len(self.plan.recipe.stages) > 1 else {}
        if values:
            self.state.checkpoints.log.write({"step": self.at.step, "epoch": epoch, **stage, **values})
