"""One optimiser step on one whole batch, however many processes and parts share it.

The losses run on detached copies of the whole batch's outputs. Each process then pushes its own rows of their
gradient back through the student. With parts, that is gradient caching (Gao et al. 2021). A samplewise loss sees only
the process's own rows, and what no other loss reads is never gathered.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kdforge.api.models import Student
from kdforge.api.outputs import Keys, Targets, only, present
from kdforge.engine.batch import Batch
from kdforge.engine.graphs import Graphs, Seed
from kdforge.engine.loss_inputs import LossInputs
from kdforge.engine.objective import Objective
from kdforge.engine.optimizer import Optimizer
from kdforge.recipe.schema import Train
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.tensors import as_float32, concatenated, rows_of, values_of


class SelectOutputs(nn.Module):
    """The student as a module that returns just the outputs that are read, which is what DDP needs to see."""

    def __init__(self, student: Student, keys: Keys) -> None:
        super().__init__()
        self.student, self.keys = student, present(keys)

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        outputs = self.student(inputs, self.keys)
        return {key: as_float32(outputs.get(key)) for key in self.keys}


class Step:
    def __init__(
        self, student: Student, keys: Keys, objective: Objective, settings: Train, hardware: Hardware, seed: int
    ) -> None:
        self.student, self.objective, self.settings, self.hardware = student, objective, settings, hardware
        self._seed, self._keys = seed, keys
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.optimizer = Optimizer(student, objective, settings, self.scaler.is_enabled())
        self._measuring = False
        self._plain = SelectOutputs(student, keys)
        if settings.compile:
            self._plain.compile(dynamic=False)
        self._shared = hardware.accelerator.prepare_model(self._plain, device_placement=False)
        wanted = settings.cuda_graphs
        if wanted == "auto":
            wanted = student.capturable and objective.is_capturable and not settings.compile
        is_possible = hardware.device.type == "cuda" and hardware.world_size == 1 and not settings.micro_batch
        self.graphs = Graphs(self.optimizer.parameters, hardware.device) if wanted and is_possible else None

    def __call__(self, batch: Batch, step: int, epoch: float, rate: float) -> Tensor:
        """Returns (terms, 3): each term's value, its weighted value, and a number that is finite if its gradient is."""
        weights, seed = self.objective.weights(epoch), partial(self.hardware.seed, self._seed, step)
        passes = partial(self._backward, epoch=epoch, weights=weights)
        if self.graphs:
            report = self.graphs.run(passes, (weights, self.objective.ramped(epoch)), batch, seed)
        else:
            report = passes(batch, seed)
        if self.hardware.world_size > 1:
            self._share_loss_gradients()
        self._update(rate)
        return report

    def gradient_norms(self, batch: Batch, step: int, epoch: float, weights: Sequence[float]) -> tuple[Tensor, Tensor]:
        """What a step with these weights reports, and its gradient's norm on each of the student's parameters.

        Nothing learns from it.
        """
        self._measuring = True
        with buffers_restored(self._plain), buffers_restored(self.objective):
            report = self._backward(batch, partial(self.hardware.seed, self._seed, step), epoch, weights)
        self._measuring = False
        norms = [p.new_zeros(()) if p.grad is None else p.grad.norm() for p in self._plain.parameters()]
        self.optimizer.inner.zero_grad()
        return report, torch.stack(norms)

    def _backward(self, batch: Batch, seed: Seed, epoch: float, weights: Sequence[float]) -> Tensor:
        hardware, counts = self.hardware, batch.counts
        parts = self._parts(counts)
        if len(parts) == 1:
            local = self._forward(self._shared, batch.inputs, seed, 0)
        else:
            with torch.no_grad(), buffers_restored(self._plain):
                pieces = [
                    self._forward(self._plain, rows_of(batch.inputs, part), seed, n) for n, part in enumerate(parts)
                ]
            local = {key: concatenated([piece[key] for piece in pieces]) for key in pieces[0]}

        leaves = LossInputs(local, counts, hardware)
        report = self._losses_backward(leaves, batch, seed, epoch, weights)
        gradients = leaves.own_gradients()
        for number, part in enumerate(parts):
            last = number == len(parts) - 1
            with nullcontext() if last else hardware.accelerator.no_sync(self._shared):
                if len(parts) > 1:
                    local = self._forward(self._shared, rows_of(batch.inputs, part), seed, number)
                keys = [key for key in gradients if local[key].requires_grad]
                own = [values_of(rows_of(gradients[key], part)) for key in keys]
                torch.autograd.backward([values_of(local[key]) for key in keys], own)
        return report

    def _parts(self, counts: Sequence[int]) -> list[slice]:
        """Equally many in every process, since they meet in synchronised batch norms."""
        count = min(math.ceil(max(counts) / (self.settings.micro_batch or max(counts))), min(counts))
        mine = counts[self.hardware.rank]
        return [slice(*ends) for ends in pairwise(mine * number // count for number in range(count + 1))]

    def _forward(self, model: nn.Module, inputs: Any, seed: Seed, part: int) -> dict[str, Tensor]:
        seed(self.hardware.rank, part)
        # Unscaled gradients underflow in fp16, and scaled ones may overflow.
        with self.hardware.autocast(not (self._measuring and self.scaler.is_enabled())):
            return model(inputs)

    def _losses_backward(
        self, leaves: LossInputs, batch: Batch, seed: Seed, epoch: float, weights: Sequence[float]
    ) -> Tensor:
        seed("losses")
        hardware, rows = self.hardware, []
        whole = own = only(self._keys, leaves.whole, "student"), batch.teacher, batch.targets
        is_shared = hardware.world_size > 1 and any(self.objective.samplewise)
        if is_shared and batch.own_teacher is not None:
            targets = Targets(**rows_of(vars(batch.targets), leaves.own_rows))
            own = only(self._keys, leaves.own, "student"), batch.own_teacher, targets
        values = self.objective.unweighted(whole, own, epoch)
        for weight, value, is_samplewise in zip(weights, values, self.objective.samplewise, strict=True):
            if is_shared and is_samplewise:
                value = value * (batch.counts[hardware.rank] / sum(batch.counts))
            if weight and value.requires_grad:
                (weight * value if self._measuring else self.scaler.scale(weight * value)).backward()
            value = value.detach().float()
            if is_shared and not (is_samplewise or hardware.is_main):  # or the sum below would count it again
                value = value * 0
            rows.append(torch.stack([value, weight * value, sum(leaves.gradient_sums(), torch.zeros_like(value))]))
        report = torch.stack(rows)
        hardware.all_reduce_sum([report] * is_shared)
        return report

    def _share_loss_gradients(self) -> None:
        """Each process has its share of a samplewise loss's. It has all of the others, but rounding may part them."""
        hardware, (shared, whole) = self.hardware, map(self.objective.parameters_of, (True, False))
        if shared:
            shared = list(compress(shared, hardware.all_reduce_max(np.array([p.grad is not None for p in shared]))))
        for parameter in shared:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            hardware.all_reduce_sum([parameter.grad])
        hardware.copy_from_main([parameter.grad for parameter in whole if parameter.grad is not None])

    def _update(self, rate: float) -> None:
        optimizer = self.optimizer
        if all(parameter.grad is None for parameter in optimizer.parameters):
            return
        optimizer.set_rate(rate)
        if self.settings.clip:
            self.scaler.unscale_(optimizer.inner)
            nn.utils.clip_grad_norm_(optimizer.parameters, self.settings.clip, foreach=True)
        self.scaler.step(optimizer.inner)
        self.scaler.update()
        optimizer.inner.zero_grad()


@contextmanager
def buffers_restored(model: nn.Module) -> Iterator[None]:
    """Undo a pass's updates to batch-norm statistics and the like."""
    buffers = ((module, *named) for module in model.modules() for named in module.named_buffers(recurse=False))
    saved = [(module, name, buffer, buffer.clone()) for module, name, buffer in buffers]
    yield
    for module, name, buffer, before in saved:
        setattr(module, name, buffer.copy_(before))  # it may have been changed in place, or replaced
