"""An EDSR-style network (Lim et al. 2017)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _convolution(given: int, made: int) -> nn.Conv2d:
    return nn.Conv2d(given, made, 3, padding=1)


def _bicubic_kernels(scale: int) -> Tensor:
    """(3 · scale², 3, 5, 5), which a pixel shuffle makes into a bicubic enlargement. onnxruntime's own is slow."""
    impulses = torch.eye(25).view(25, 1, 5, 5)
    middles = F.pixel_unshuffle(F.interpolate(impulses, scale_factor=scale, mode="bicubic"), scale)[..., 2, 2]
    return torch.block_diag(*[middles.T] * 3).view(-1, 3, 5, 5)


class _Block(nn.Sequential):
    def __init__(self, width: int, gain: float) -> None:
        super().__init__(_convolution(width, width), nn.ReLU(inplace=True), _convolution(width, width))
        self.gain = gain

    def forward(self, maps: Tensor) -> Tensor:
        return maps.add(super().forward(maps), alpha=self.gain)


class Edsr(nn.Module):
    """Residual blocks with no norms. Unlike the paper's, it enlarges in one last step, and predicts only the
    difference from a bicubic enlargement, which it learns in far fewer steps."""

    bicubic: Tensor

    def __init__(self, scale: int, width: int, depth: int) -> None:
        super().__init__()
        self.scale, self.reach = scale, 2 * depth + 3
        self.stages = [f"blocks.{math.ceil(quarter * depth / 4) - 1}" for quarter in range(1, 5)]
        self.first = _convolution(3, width)
        self.blocks = nn.Sequential(*(_Block(width, 0.1 if width > 128 else 1.0) for _ in range(depth)))
        self.join, self.last = _convolution(width, width), _convolution(width, 3 * scale**2)
        self.register_buffer("bicubic", _bicubic_kernels(scale), persistent=False)

    def forward(self, small: Tensor) -> Tensor:
        maps = self.first(4 * (small - 0.5))
        detail = self.last(maps + self.join(self.blocks(maps)))
        with torch.autocast(small.device.type, enabled=False):
            blurred = F.conv2d(F.pad(small, (2, 2, 2, 2), "replicate"), self.bicubic)
        # A small gain starts it near the bicubic picture, and keeps 16-bit rounding below one grey level.
        return F.pixel_shuffle(blurred.add(detail, alpha=0.1), self.scale)
