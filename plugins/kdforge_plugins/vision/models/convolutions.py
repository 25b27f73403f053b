"""Sends a training pass's convolutions to faster or safer ways of computing the same thing on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kdforge_plugins.vision.models import depthwise, winograd

_LEAST_STRIDED = 16  # channels


def faster_convolutions(pixels: Tensor) -> AbstractContextManager[Any]:
    """While it is entered, the convolutions that gain from it are rerouted. No module is changed."""
    return FasterConvolutions() if pixels.is_cpu and not torch.compiler.is_compiling() else nullcontext()


class FasterConvolutions(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.conv2d or len(args) != 7 or not all(isinstance(pair, tuple) for pair in args[3:6]):
            return func(*args, **kwargs or {})
        maps, weight, bias, *geometry = args
        if (
            weight.shape[2:] == (1, 1)
            and max(geometry[0]) > 1
            and weight.shape[1] < _LEAST_STRIDED
            and not any(geometry[1])
        ):
            # oneDNN's own backward pass for this writes outside its memory.
            return func(maps[..., :: geometry[0][0], :: geometry[0][1]], weight, bias, 1, *geometry[1:])
        if depthwise.suits(maps, weight, *geometry):
            result = depthwise.convolve(maps, weight, *geometry[:2])
        elif geometry == [(1, 1), (1, 1), (1, 1), 1] and winograd.gains() and (way := winograd.way(maps, weight)):
            result = way(maps, weight)
        else:
            return func(*args)
        return result if bias is None else result + bias.to(result.dtype)[:, None, None]
