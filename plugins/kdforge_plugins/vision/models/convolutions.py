"""Swaps a network's convolutions for ones that train faster, or more safely, on a CPU. They compute the same."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from timm.layers import Conv2dSame, pad_same
from torch import Tensor, nn

from kdforge_plugins.vision.models import depthwise, winograd

_LEAST_STRIDED = 16  # channels


class DepthwiseConv2d(nn.Conv2d):
    def _conv_forward(self, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not _is_eager_training(self, maps):
            return super()._conv_forward(maps, weight, bias)
        return _biased(depthwise.convolve(maps, weight, self.stride, self.padding), bias)


class SameDepthwiseConv2d(DepthwiseConv2d):
    """For timm's `Conv2dSame`, which pads as TensorFlow does."""

    def forward(self, maps: Tensor) -> Tensor:
        return self._conv_forward(pad_same(maps, [*self.kernel_size], [*self.stride]), self.weight, self.bias)


class WinogradConv2d(nn.Conv2d):
    def _conv_forward(self, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (_is_eager_training(self, maps) and (convolve := winograd.way(maps))):
            return super()._conv_forward(maps, weight, bias)
        return _biased(convolve(maps, weight), bias)


@contextmanager
def cpu_convolutions(net: nn.Module) -> Iterator[None]:
    """Each module changes its class in place, so it keeps its parameters and hooks, and is its plain self after."""
    with ExitStack() as undo:
        for conv in (module for module in net.modules() if isinstance(module, nn.Conv2d)):
            if _corrupts_memory(conv):
                undo.enter_context(conv.register_forward_pre_hook(partial(_subsampled, conv.stride)))
                undo.callback(setattr, conv, "stride", conv.stride)
                conv.stride = (1, 1)
            elif faster := _faster_class(conv):
                own: Any = type(conv)
                undo.callback(setattr, conv, "__class__", own)
                conv.__class__ = _combined(faster, own)
        yield


def _corrupts_memory(conv: nn.Conv2d) -> bool:
    """oneDNN's backward pass for a strided 1x1 convolution of few channels writes outside its memory."""
    is_strided = conv.kernel_size == (1, 1) and max(conv.stride) > 1 and conv.padding in ((0, 0), "valid")
    return is_strided and conv.in_channels // conv.groups < _LEAST_STRIDED


def _subsampled(stride: tuple[int, ...], _: nn.Module, inputs: Any) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def _faster_class(conv: Any) -> Any:
    if type(conv)._conv_forward is not nn.Conv2d._conv_forward:
        return None
    if conv.padding_mode != "zeros" or isinstance(conv.padding, str) or conv.dilation != (1, 1):
        return None
    if _has_only_avx2():
        return WinogradConv2d if winograd.suits(conv) else None
    if not depthwise.suits(conv):
        return None
    return SameDepthwiseConv2d if type(conv).forward is Conv2dSame.forward else DepthwiseConv2d


def _has_only_avx2() -> bool:
    """Winograd's method gains only there, and the depthwise rewrite only with wider vectors."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


@cache
def _combined(faster: type, own: type) -> type:
    """Its own class may add to a convolution, as a parametrised one does."""
    return faster if own is nn.Conv2d else type(faster.__name__, (faster, own), {})


def _is_eager_training(conv: nn.Module, maps: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (conv.training or torch.is_grad_enabled()):
        return False
    return maps.ndim == 4 and maps.is_contiguous(memory_format=torch.channels_last)


def _biased(result: Tensor, bias: Tensor | None) -> Tensor:
    return result if bias is None else result + bias.to(result.dtype)[:, None, None]
