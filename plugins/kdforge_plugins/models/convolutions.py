"""Sends a training pass's convolutions to faster ways of computing the same thing on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kdforge_plugins.models import depthwise, winograd


def faster_convolutions(pixels: Tensor) -> AbstractContextManager[Any]:
    """While it is entered, the convolutions that gain from it are rerouted. No module is changed."""
    return FasterConvolutions() if pixels.is_cpu and not torch.compiler.is_compiling() else nullcontext()


class FasterConvolutions(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.conv2d or len(args) != 7 or not all(isinstance(pair, tuple) for pair in args[3:6]):
            return func(*args, **kwargs or {})
        maps, weight, bias, *geometry = args
        if depthwise.suits(maps, weight, *geometry):
            result = depthwise.convolve(maps, weight, *geometry[:2])
        elif geometry == [(1, 1), (1, 1), (1, 1), 1] and winograd.gains() and (way := winograd.way(maps, weight)):
            result = way(maps, weight)
        else:
            return func(*args)
        return result if bias is None else result + bias.to(result.dtype)[:, None, None]
