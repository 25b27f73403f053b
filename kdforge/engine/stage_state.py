"""All that a stage changes as it trains, which is what a checkpoint holds."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kdforge.engine.checkpoints import Checkpoints, Tensors
from kdforge.engine.loss_meter import LossMeter
from kdforge.engine.step import Step
from kdforge.runtime.errors import Diverged
from kdforge.runtime.signals import interrupt
from kdforge.runtime.tensors import load_state

Weights = dict[str, Tensor]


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


class StageState:
    """`learned` carries the losses' parameters from stage to stage. `signals` gathers those that wait for a save."""

    def __init__(self, step: Step, at: Position, learned: Weights, checkpoints: Checkpoints) -> None:
        self.step, self.at, self.checkpoints = step, at, checkpoints
        self._student, self._learned = step.student, learned
        step.objective.inherit(learned)
        step.objective.measured = at.weights
        self.losses = LossMeter([term.name for term in step.objective.terms], at.unlogged, step.hardware.precision)
        self.average = copied(step.student.state_dict()) if step.settings.ema else {}
        self.best: Weights = {}
        # Some models keep limits that are infinite from the start.
        self._infinite = {name for name, value in step.student.state_dict().items() if value.isinf().any()}
        self.signals: list[int] = []
        self._saved_at, self._saved_step = time.monotonic(), at.step

    def update_average(self, stage_step: int) -> None:
        if not self.step.settings.ema:
            return
        # A shorter memory at first, or the untrained start would linger in the average.
        decay = min(self.step.settings.ema, (1 + stage_step) / (10 + stage_step))
        averages, values = [], []
        for name, value in self._student.state_dict().items():
            if value.is_floating_point() and name not in self._infinite:
                averages.append(self.average[name])
                values.append(value)
            else:
                self.average[name].copy_(value)
        torch._foreach_lerp_(averages, values, 1 - decay)

    def check_finite(self) -> None:
        self.losses.settle()
        for owner, module in (("the student's", self._student), ("a loss's", self.step.objective)):
            state = module.state_dict().items()
            tensors = {name: value for name, value in state if value.is_floating_point() and name not in self._infinite}
            if tensors and not torch.stack([value.sum() for value in tensors.values()]).isfinite().all():
                name = next(name for name, value in tensors.items() if not value.sum().isfinite())
                fault = f"{owner} {name} is not finite at step {self.at.step}, though every loss is."
                raise Diverged(f"{fault} {self.losses.advice}")

    def save_if_older_than(self, seconds: float) -> None:
        """Also save, and then stop, if a signal came. The processes agree on both."""
        is_due = time.monotonic() - self._saved_at >= seconds
        received, is_due = self.step.hardware.all_reduce_max(np.array([max(self.signals, default=0), is_due]))
        if received or is_due:
            self._save()
        if received:
            self.checkpoints.wait()
            interrupt(int(received))

    def save_and_wait(self) -> None:
        if self._saved_step != self.at.step:
            self._save()
        self.checkpoints.wait()

    def _save(self) -> None:
        self.check_finite()
        position = replace(self.at, scaler=self.step.scaler.state_dict(), log_bytes=self.checkpoints.log.size())
        tensors = {
            "student": self._student.state_dict(),
            "losses": self._learned | self.step.objective.state_dict(),
            "optimizer": self.step.optimizer.state_dict(),
            "average": self.average,
            "best": self.best,
        }
        self.checkpoints.save(asdict(position), tensors)
        self._saved_at, self._saved_step = time.monotonic(), self.at.step

    def restore(self, tensors: Tensors) -> None:
        load_state(self._student, tensors["student"])
        self.step.optimizer.load_state_dict(tensors.get("optimizer", {}))
        self.step.scaler.load_state_dict(self.at.scaler)
        self.best = copied(tensors.get("best", {}))
        for name, value in tensors.get("average", {}).items():
            self.average[name].copy_(value)

    def finish(self) -> None:
        """Leave the student as it should be saved, and the losses' parameters for the next stage."""
        self.save_and_wait()
        self._learned |= self.step.objective.state_dict()
        if weights := self.best or self.average:
            load_state(self._student, weights)


def copied(state: Weights) -> Weights:
    return {name: value.detach().clone() for name, value in state.items()}


@contextmanager
def swap_weights(student: nn.Module, weights: Weights) -> Iterator[None]:
    """The student with other weights for a while, if any are given."""
    own = copied(student.state_dict()) if weights else {}
    try:
        load_state(student, weights, strict=False)
        yield
    finally:
        load_state(student, own, strict=False)
