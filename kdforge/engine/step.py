"""One optimiser step on one whole batch, however many processes and parts share it.

The losses run on detached copies of the whole batch's outputs. Each process then pushes its own rows of their
gradient back through the student. With parts, that is gradient caching (Gao et al. 2021).
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from kdforge.api.models import Student
from kdforge.api.outputs import only
from kdforge.engine.batch import Batch
from kdforge.engine.graphs import Graphs, Seed
from kdforge.engine.objective import Objective
from kdforge.engine.optimizer import Optimizer
from kdforge.recipe.schema import Train
from kdforge.runtime.hardware import Hardware
from kdforge.teacher.frozen import rows_of
from kdforge.teacher.outputs import Keys, as_float32, present


class Reading(nn.Module):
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
        self.objective, self._settings, self._hardware, self._seed, self._keys = (
            objective,
            settings,
            hardware,
            seed,
            keys,
        )
        self.scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.precision == "fp16")
        self.optimizer = Optimizer(student, objective, settings, self.scaler.is_enabled())
        self._measuring = False
        self._plain = Reading(student, keys)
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
        weights, seed = self.objective.weights(epoch), partial(self._hardware.seed, self._seed, step)
        passes = partial(self._backward, epoch=epoch, weights=weights)
        if self.graphs:
            report = self.graphs.run(passes, (weights, self.objective.ramped(epoch)), batch, seed)
        else:
            report = passes(batch, seed)
        # Every process has the whole gradient of the losses' own parameters; a copy keeps rounding from parting them.
        self._hardware.copy_from_main([p.grad for p in self.objective.parameters() if p.grad is not None])
        self._update(rate)
        return report

    def gradient_norms(self, batch: Batch, step: int, epoch: float, weights: Sequence[float]) -> tuple[Tensor, Tensor]:
        """What a step with these weights reports, and its gradient's norm on each of the student's parameters.

        Nothing learns from it.
        """
        self._measuring = True
        with _buffers_restored(self._plain), _buffers_restored(self.objective):
            report = self._backward(batch, partial(self._hardware.seed, self._seed, step), epoch, weights)
        self._measuring = False
        norms = [p.new_zeros(()) if p.grad is None else p.grad.norm() for p in self._plain.parameters()]
        self.optimizer.inner.zero_grad()
        return report, torch.stack(norms)

    def _backward(self, batch: Batch, seed: Seed, epoch: float, weights: Sequence[float]) -> Tensor:
        hardware, counts = self._hardware, batch.counts
        parts = self._parts(counts)
        if len(parts) == 1:
            local = self._forward(self._shared, batch.inputs, seed, 0)
        else:
            with torch.no_grad(), _buffers_restored(self._plain):
                pieces = [
                    self._forward(self._plain, rows_of(batch.inputs, part), seed, n) for n, part in enumerate(parts)
                ]
            local = {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}

        whole = {
            key: hardware.gather(part, counts).requires_grad_(part.is_floating_point()) for key, part in local.items()
        }
        report = self._losses_backward(whole, batch, seed, epoch, weights)

        # DDP averages over the processes, but their rows' gradients should add up.
        mine = slice(sum(counts[: hardware.rank]), sum(counts[: hardware.rank + 1]))
        gradients = {
            key: (torch.zeros_like(part) if part.grad is None else part.grad)[mine] * hardware.world_size
            for key, part in whole.items()
            if part.requires_grad
        }
        for number, part in enumerate(parts):
            last = number == len(parts) - 1
            with nullcontext() if last else hardware.accelerator.no_sync(self._shared):
                if len(parts) > 1:
                    local = self._forward(self._shared, rows_of(batch.inputs, part), seed, number)
                keys = [key for key in gradients if local[key].requires_grad]
                torch.autograd.backward([local[key] for key in keys], [gradients[key][part] for key in keys])
        return report

    def _parts(self, counts: Sequence[int]) -> list[slice]:
        """Equally many in every process, since they meet in synchronised batch norms."""
        count = min(math.ceil(max(counts) / (self._settings.micro_batch or max(counts))), min(counts))
        mine = counts[self._hardware.rank]
        return [slice(*ends) for ends in pairwise(mine * number // count for number in range(count + 1))]

    def _forward(self, model: nn.Module, inputs: Any, seed: Seed, part: int) -> dict[str, Tensor]:
        seed(self._hardware.rank, part)
        # Unscaled gradients underflow in fp16, and scaled ones may overflow.
        with self._hardware.autocast(not (self._measuring and self.scaler.is_enabled())):
            return model(inputs)

    def _losses_backward(
        self, whole: dict[str, Tensor], batch: Batch, seed: Seed, epoch: float, weights: Sequence[float]
    ) -> Tensor:
        seed("losses")
        student = only(dict.fromkeys(self._keys) | whole, "student")
        rows = []
        values = self.objective.unweighted(student, batch.teacher, batch.targets, epoch)
        for weight, value in zip(weights, values, strict=True):
            if weight and value.requires_grad:
                (weight * value if self._measuring else self.scaler.scale(weight * value)).backward()
            value = value.detach().float()
            gradient = sum(
                (part.grad.sum() for part in whole.values() if part.grad is not None), torch.zeros_like(value)
            )
            rows.append(torch.stack([value, weight * value, gradient]))
        return torch.stack(rows)

    def _update(self, rate: float) -> None:
        optimizer = self.optimizer
        if all(parameter.grad is None for parameter in optimizer.parameters):
            return
        optimizer.set_rate(rate)
        if self._settings.clip:
            self.scaler.unscale_(optimizer.inner)
            nn.utils.clip_grad_norm_(optimizer.parameters, self._settings.clip, foreach=True)
        self.scaler.step(optimizer.inner)
        self.scaler.update()
        optimizer.inner.zero_grad()


@contextmanager
def _buffers_restored(model: nn.Module) -> Iterator[None]:
    """Undo a pass's updates to batch-norm statistics and the like."""
    buffers = ((module, *named) for module in model.modules() for named in module.named_buffers(recurse=False))
    saved = [(module, name, buffer, buffer.clone()) for module, name, buffer in buffers]
    yield
    for module, name, buffer, before in saved:
        setattr(module, name, buffer.copy_(before))  # it may have been changed in place, or replaced
