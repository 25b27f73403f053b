"""Fake quantisation: rounds weights and activations as the exported int8 file will, and lets gradients through."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kdforge import with_int8_range

_WEIGHT_STEPS = 64  # either side of zero, as the export has them

Place = tuple[str, str, int]
"""A module's path, "input" or "output", and which of its calls in a pass."""


def rounded(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """To the nearest of 256 even steps from `low` to `high`, one of which is zero."""
    step = (high - low) / 255
    zero = _round(-low / step)
    return (_round((values.float() / step + zero).clamp(0, 255)) - zero) * step


def _round(values: Tensor) -> Tensor:
    return values + (values.round() - values).detach()


class Rounding(nn.Module):
    """Hooks into a model. `tensors` lists, for each rounded activation, its places and its first range.

    Each end of a range is learned as a factor, so that one learning rate suits all of them.
    """

    def __init__(self, model: nn.Module, net: nn.Module, tensors: list[dict[str, Any]]) -> None:
        super().__init__()
        self._first = [(tensor["low"], tensor["high"]) for tensor in tensors]
        self.log_factors = nn.Parameter(torch.zeros(2 * len(tensors)))
        self._numbers = {tuple(place): n for n, tensor in enumerate(tensors) for place in tensor["places"]}
        self._calls: Counter[tuple[str, str]] = Counter()
        self._fixed: list[list[float]] = []
        net.register_forward_pre_hook(self._begin)
        for path, side in dict.fromkeys(place[:2] for place in self._numbers):
            module = net.get_submodule(path)
            if side == "input":
                module.register_forward_pre_hook(partial(self._before, path))
            else:
                module.register_forward_hook(partial(self._after, path))
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.register_forward_pre_hook(_shadow_weight)
                module.register_forward_hook(_unshadow_weight, always_call=True)

    def train(self, mode: bool = True) -> Rounding:
        """An exporter can't read numbers out of tensors, so they are read here."""
        factors = [] if mode else self.log_factors.detach().exp().view(-1, 2).tolist()
        self._fixed = [[a * b for a, b in zip(*pair, strict=True)] for pair in zip(self._first, factors, strict=False)]
        return super().train(mode)

    def _begin(self, *_: Any) -> None:
        self._calls.clear()

    def _before(self, path: str, _: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
        return self._at(path, "input", given[0]), *given[1:]

    def _after(self, path: str, _: nn.Module, given: Any, result: Tensor) -> Tensor:
        return self._at(path, "output", result)

    def _at(self, path: str, side: str, values: Tensor) -> Tensor:
        number = self._numbers.get((path, side, self._calls[path, side]))
        self._calls[path, side] += 1
        if number is None:
            return values
        if torch.onnx.is_in_onnx_export():
            return with_int8_range(values, *self._fixed[number])
        (low, high), factors = self._first[number], self.log_factors[2 * number : 2 * number + 2].exp()
        return rounded(values, low * factors[0], high * factors[1])


def _shadow_weight(module: Any, _: Any) -> None:
    """An attribute hides the parameter for one call, so the weights keep their names.

    A batch norm after it only scales each channel, which doesn't change how that channel rounds.
    """
    if not torch.onnx.is_in_onnx_export():
        weight = module.weight
        step = weight.detach().abs().amax(tuple(range(1, weight.ndim)), keepdim=True).clamp(min=1e-12) / _WEIGHT_STEPS
        vars(module)["weight"] = _round(weight / step) * step


def _unshadow_weight(module: nn.Module, *_: Any) -> None:
    vars(module).pop("weight", None)
