"""Faster 3x3 convolutions in float32 on a CPU, by Winograd's minimal filtering (Lavin and Gray 2016).

It needs a quarter of the multiplications, and agrees with torch's own to a few parts in a million.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_POINTS = (0.0, 0.7, -0.7, 1.5, -1.5)  # and infinity; points near 1 keep the rounding small
# Along one axis, y0 = m + (w2 - w1) x1 and y1 = m + (w0 - w1) x0 with m = w1 (x0 + x1): what is done to x, w and y.
_TWO_BY_TWO = ([[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1, 0], [1, 0, 1]])
_LEAST_CHANNELS, _LEAST_TILES = 64, 64
_CHUNK_TILES = 256  # which stay in the cache from one product to the next


def suits(conv: nn.Conv2d) -> bool:
    is_plain = (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
    return is_plain and min(conv.in_channels, conv.out_channels) >= _LEAST_CHANNELS


def way(maps: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    """None where torch's own is as fast."""
    if maps.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return None
    if maps.shape[2:] == (2, 2):
        return _two_by_two
    tiles = len(maps) * _tiles_along(maps.shape[2]) * _tiles_along(maps.shape[3])
    filled = len(maps) * maps.shape[2] * maps.shape[3] / max(16 * tiles, 1)
    return _Convolution.apply if tiles >= _LEAST_TILES and filled > 0.6 else None


def _two_by_two(maps: Tensor, weight: Tensor) -> Tensor:
    """The last stage at 64 px, where most of a kernel lies on padding: 9 products give what torch takes 36 for."""
    data, kernel, result = _two_by_two_transforms()
    kernels, points = _each(kernel, weight.flatten(2).mT), _each(data, maps.flatten(2).mT)
    products = torch.bmm(kernels.transpose(0, 1), points.permute(1, 2, 0))  # so that no gradient needs transposing
    output = (result @ products.flatten(1)).view(2, 2, -1, len(maps)).permute(3, 2, 0, 1)
    return output.contiguous(memory_format=torch.channels_last)


@cache
def _two_by_two_transforms() -> list[Tensor]:
    return [_on_both_axes(torch.tensor(matrix)) for matrix in _TWO_BY_TWO]


def _on_both_axes(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


def _tiles_along(side: int) -> int:
    return -(-side // 4)


@cache
def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Of a flattened 6x6 input tile (36, 36), of a kernel (36, 9), and back to a 4x4 output tile (16, 36)."""

    def values(terms: int) -> Tensor:
        """From a polynomial's coefficients to its values at the points."""
        finite = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(terms)
        return torch.cat([finite, torch.eye(terms)[-1:]])

    return _on_both_axes(values(6).inverse().T), _on_both_axes(values(3)), _on_both_axes(values(4).T)


def _spread(maps: Tensor, side: int, transform: Tensor) -> Tensor:
    """(B, H, W, C) to (36, tiles, C), from the tiles of this side that lie around each 4x4 block."""
    margin, (_, height, width, channels) = (side - 4) // 2, maps.shape
    padding = (0, 0, margin, margin + -width % 4, margin, margin + -height % 4)
    tiles = (F.pad(maps, padding) if any(padding) else maps).unfold(1, side, 4).unfold(2, side, 4)
    return _each(transform, tiles.movedim(3, -1).reshape(-1, side * side, channels)).transpose(0, 1)


def _each(transform: Tensor, tiles: Tensor) -> Tensor:
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


def _chunk(maps: Tensor) -> int:
    """How many of (B, H, W, C) to take at once."""
    return -(-_CHUNK_TILES // (_tiles_along(maps.shape[1]) * _tiles_along(maps.shape[2])))


def _convolved(maps: Tensor, kernels: Tensor) -> Tensor:
    """(B, C, H, W) by (3, 3, C, K) gives (B, K, H, W)."""
    data, kernel, result = _transforms()
    (count, _, height, width), made = maps.shape, kernels.shape[3]
    spread_kernels = (kernel @ kernels.reshape(9, -1)).view(36, -1, made)
    output = torch.empty(count, made, height, width, memory_format=torch.channels_last)
    maps, down, across = maps.permute(0, 2, 3, 1), _tiles_along(height), _tiles_along(width)
    for part, target in zip(maps.split(_chunk(maps)), output.permute(0, 2, 3, 1).split(_chunk(maps)), strict=True):
        blocks = _each(result, torch.bmm(_spread(part, 6, data), spread_kernels).transpose(0, 1))
        blocks = blocks.view(-1, down, across, 4, 4, made).transpose(2, 3)
        if height % 4 or width % 4:
            target.copy_(blocks.reshape(-1, 4 * down, 4 * across, made)[:, :height, :width])
        else:
            target.view(blocks.shape).copy_(blocks)
    return output


def _weight_gradient(maps: Tensor, upstream: Tensor) -> Tensor:
    data, kernel, result = _transforms()
    maps, upstream = maps.permute(0, 2, 3, 1), upstream.permute(0, 2, 3, 1)
    total = maps.new_zeros(36, upstream.shape[3], maps.shape[3])
    for part, slope in zip(maps.split(_chunk(maps)), upstream.split(_chunk(maps)), strict=True):
        total.baddbmm_(_spread(slope, 4, result.T).mT, _spread(part, 6, data))
    return (kernel.T @ total.view(36, -1)).view(3, 3, *total.shape[1:]).permute(2, 3, 0, 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(maps, weight)
        return _convolved(maps, weight.permute(2, 3, 1, 0))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (maps, weight), needs = context.saved_tensors, context.needs_input_grad
        return (
            _convolved(upstream, weight.flip(2, 3).permute(2, 3, 0, 1)) if needs[0] else None,
            _weight_gradient(maps, upstream) if needs[1] else None,
        )
