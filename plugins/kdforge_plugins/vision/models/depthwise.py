"""A faster backward pass for depthwise convolutions on a CPU.

oneDNN has quick kernels for their forward pass, but falls back to a general one, tens of times slower, for the
input's gradient at a stride and for the gradient of a kernel larger than 3x3. Both are rewritten as quick cases.
"""

from operator import lt
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

Pair = Any  # of ints, down and across
_TILE = 3


def suits(conv: nn.Conv2d) -> bool:
    is_depthwise = conv.in_channels == conv.out_channels == conv.groups > 1
    is_slow = max(conv.stride) > 1 or max(conv.kernel_size) > _TILE
    return is_depthwise and is_slow and all(map(lt, conv.padding, conv.kernel_size, strict=True))


def convolve(maps: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """(B, C, H, W) by (C, 1, h, w), in autocast's type if that is on."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else maps.dtype
    return _Convolution.apply(maps.to(dtype), weight.to(dtype), stride, padding)


def _input_gradient(maps: Tensor, weight: Tensor, upstream: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """A convolution with the kernel turned round, of the upstream gradient with zeros where the stride skipped."""
    if max(stride) > 1:
        sides = (side + 2 * pad - k + 1 for side, pad, k in zip(maps.shape[2:], padding, weight.shape[2:], strict=True))
        spread = upstream.new_zeros(len(maps), *sides, len(weight)).permute(0, 3, 1, 2)
        spread[..., :: stride[0], :: stride[1]] = upstream
        upstream = spread
    margins = [side - 1 - pad for side, pad in zip(weight.shape[2:], padding, strict=True)]
    return F.conv2d(upstream, weight.flip(2, 3), padding=margins, groups=len(weight))


def _weight_gradient(maps: Tensor, weight: Tensor, upstream: Tensor, stride: Pair, padding: Pair) -> Tensor:
    """Put together from 3x3 tiles, each of which is a small kernel's gradient on shifted maps."""
    channels, _, height, width = weight.shape
    if max(height, width) <= _TILE:
        return conv2d_weight(maps, weight.shape, upstream, stride, padding, groups=channels)
    padded = F.pad(maps, (padding[1], padding[1] + -width % _TILE, padding[0], padding[0] + -height % _TILE))
    down, across = ((side - 1) * step + _TILE for side, step in zip(upstream.shape[2:], stride, strict=True))

    def tile(top: int, left: int) -> Tensor:
        shifted = padded[..., top : top + down, left : left + across].contiguous(memory_format=torch.channels_last)
        return conv2d_weight(shifted, (channels, 1, _TILE, _TILE), upstream, stride, groups=channels)

    rows = [torch.cat([tile(top, left) for left in range(0, width, _TILE)], 3) for top in range(0, height, _TILE)]
    return torch.cat(rows, 2)[..., :height, :width]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Tensor:
        context.save_for_backward(maps, weight)
        context.geometry = stride, padding
        return F.conv2d(maps, weight, None, stride, padding, groups=len(weight))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        given: Any = *context.saved_tensors, upstream.contiguous(memory_format=torch.channels_last), *context.geometry
        needs = context.needs_input_grad
        return _input_gradient(*given) if needs[0] else None, _weight_gradient(*given) if needs[1] else None, None, None
