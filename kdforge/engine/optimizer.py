"""The optimiser, its schedule, and the parts of the student that it leaves alone."""

import math

import torch
from torch import Tensor, nn

from kdforge.api.models import Student
from kdforge.recipe.schema import Train
from kdforge.runtime.errors import UserError

_WEIGHT_DECAY = {"adamw": 0.05, "sgd": 5e-4}


def frozen_modules(student: Student, settings: Train) -> list[nn.Module]:
    """Every module that `train.freeze` covers."""
    heads = {module for head in student.heads() for module in head.modules()}
    modules: list[nn.Module] = []
    for path in settings.freeze:
        try:
            if path == "backbone":
                modules += [module for module in student.modules() if module not in heads]
            else:
                modules += student.module_at(path).modules()
        except AttributeError:
            raise UserError(
                f'the student has no module "{path}". Name "backbone" or a module\'s path.', "freeze"
            ) from None
    held = {parameter for module in modules for parameter in module.parameters(recurse=False)}
    if held and held >= set(student.parameters()):
        raise UserError("leaves nothing of the student to train.", "freeze")
    return modules


def rate_factor(settings: Train, step: int, steps_per_epoch: int, total: int) -> float:
    """The share of the peak rate at a step of the stage. It depends on nothing else, so processes can't skew it."""
    warmup = round(0.05 * total if settings.warmup_epochs is None else settings.warmup_epochs * steps_per_epoch)
    if step < warmup:
        return (step + 1) / warmup
    if settings.schedule == "cosine":
        return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2
    return settings.gamma ** sum(step >= milestone * steps_per_epoch for milestone in settings.milestones)


class Optimizer:
    """A fused optimiser over the student and the losses. Biases and norms' scales are not decayed."""

    def __init__(self, student: Student, objective: nn.Module, settings: Train, scaled: bool) -> None:
        self.parameters = [p for p in (*student.parameters(), *objective.parameters()) if p.requires_grad]
        heads = {parameter for module in (*student.heads(), objective) for parameter in module.parameters()}
        decay = _WEIGHT_DECAY[settings.optimizer] if settings.weight_decay is None else settings.weight_decay
        grouped: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in self.parameters:
            peak = settings.lr if parameter in heads else settings.backbone_lr or settings.lr
            grouped.setdefault((peak, decay if parameter.ndim > 1 else 0.0), []).append(parameter)
        groups = [{"params": params, "peak": peak, "weight_decay": decay} for (peak, decay), params in grouped.items()]
        self.inner: torch.optim.Optimizer
        if settings.optimizer == "adamw":
            self.inner = torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=True)
        else:
            # Fused SGD leaves its momentum uninitialised if the loss scaler skips the first step.
            self.inner = torch.optim.SGD(groups, momentum=settings.momentum, fused=not scaled)

    def set_rate(self, factor: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = group["peak"] * factor

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{number}.{name}": value
            for number, parameter in enumerate(self.parameters)
            for name, value in self.inner.state.get(parameter, {}).items()
            if value is not None
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        for key, value in tensors.items():
            number, _, name = key.partition(".")
            parameter = self.parameters[int(number)]
            # Fused kernels walk memory in order, so the state must be laid out as its parameter is.
            restored = (
                value.to(parameter.device, copy=True) if name == "step" else torch.empty_like(parameter).copy_(value)
            )
            self.inner.state[parameter][name] = restored
