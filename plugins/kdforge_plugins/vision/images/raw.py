"""Evaluation's resizing, cropping and normalising as a module, so that an exported file can take plain bytes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from kdforge import UserError
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.sources import Source

LONGEST_SIDE = 2048
AXES = {0: "batch", 1: "height", 2: "width"}


@dataclass(frozen=True)
class RawSpec:
    """Whole images, for a file that prepares them as `spec` says."""

    spec: ImageSpec

    def __post_init__(self) -> None:
        if self.spec.interpolation not in ("bilinear", "bicubic"):
            raise UserError("takes a student whose `interpolation` is bilinear or bicubic.", "raw")

    def of(self, source: Source) -> Tensor:
        """(1, H, W, 3) bytes."""
        with source.with_filename():
            image = source.image(self.spec.least_side)
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(image))[None]


class Preparation(nn.Module):
    """From (B, H, W, 3) bytes of any size to (B, channels, *size), as `ImageSpec.for_evaluation` and then the model do.

    Each axis is one product with a matrix of Pillow's weights, so that only the input's shape varies, and every
    runtime has the operators.
    """

    _mean: Tensor
    _std: Tensor
    _fill: Tensor

    def __init__(self, spec: ImageSpec) -> None:
        super().__init__()
        self._spec = spec
        for name, values in (("_mean", spec.mean), ("_std", spec.std), ("_fill", spec.fill)):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)

    def forward(self, image: Tensor) -> Tensor:
        pixels = image.permute(0, 3, 1, 2).float()
        if self._spec.channels == 1:
            pixels = (0.299 * pixels[:, :1] + 0.587 * pixels[:, 1:2] + 0.114 * pixels[:, 2:]).round()
        down, across = (torch.arange(side).float() + 0.5 for side in image.shape[1:3])
        height, width = self._resized(down.amax(0, True) + 0.5, across.amax(0, True) + 0.5)
        rows, columns = (
            self._weights(down, height, self._spec.size[0]),
            self._weights(across, width, self._spec.size[1]),
        )
        pixels = _as_bytes(rows @ _as_bytes(pixels @ columns.T))
        pixels = pixels + (1 - rows.sum(1, True) * columns.sum(1)).round() * self._fill
        return (pixels / 255 - self._mean) / self._std

    def _resized(self, height: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
        """The size that timm gives the whole image before it crops or pads."""
        spec = self._spec
        tall, wide = (math.floor(side / spec.crop_pct) for side in spec.size)
        if spec.fit == "squash":
            return torch.full_like(height, tall), torch.full_like(width, wide)
        if spec.fit == "crop" and tall == wide:
            shorter = torch.minimum(height, width)
            return (tall * height / shorter).floor(), (wide * width / shorter).floor()
        ratio = (torch.minimum if spec.fit == "crop" else torch.maximum)(height / tall, width / wide)
        return (height / ratio).round().clamp(min=1), (width / ratio).round().clamp(min=1)

    def _weights(self, centres: Tensor, resized: Tensor, size: int) -> Tensor:
        """(size, pixels along the axis). A row of padding is zero."""
        spare = (resized - size) / 2
        places = torch.arange(size).float() + 0.5 + torch.where(spare < 0, spare.ceil(), spare.round())
        step = (centres.amax(0, True) + 0.5) / resized
        gaps = ((centres - (places * step)[:, None]) / step.clamp(min=1)).abs()
        weights = (1 - gaps).clamp(min=0) if self._spec.interpolation == "bilinear" else _cubic(gaps)
        is_inside = ((places > 0) & (places < resized)).float()[:, None]
        return weights * (is_inside / (weights.sum(1, True) + 2 * (1 - is_inside)))


def _cubic(gaps: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5."""
    near, far = gaps.clamp(max=1), gaps.clamp(1, 2)
    return (1.5 * near - 2.5) * near * near + 1 + ((2.5 - 0.5 * far) * far - 4) * far + 2


def _as_bytes(pixels: Tensor) -> Tensor:
    """Pillow rounds after each axis."""
    return (pixels + 0.5).floor().clamp(0, 255)
