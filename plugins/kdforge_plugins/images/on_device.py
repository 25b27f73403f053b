"""Crops, flips and resizes a whole batch on the GPU.

Enlarging small images is most of a loader's work and of what it sends. So it sends them as they are, with where each
view lies, and two matrix products apply the weights that Pillow would. The pixels agree to rounding.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from kdforge_plugins.images.augment import View, placement
from kdforge_plugins.images.form import ImageForm

KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).clamp(min=0),
    "bicubic": lambda x: torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2),
}


def packed(images: Sequence[Image.Image], views: Sequence[View], form: ImageForm) -> dict[str, Tensor]:
    """`pixels`: (B, H, W, C), padded to the largest. `spans`: (B, 2, 6), for x and then y, as `_weights` reads them."""
    width, height = np.max([image.size for image in images], axis=0)
    pixels, spans = np.zeros((len(images), height, width, form.channels), np.uint8), []
    for canvas, image, view in zip(pixels, images, views, strict=True):
        canvas[: image.height, : image.width] = np.atleast_3d(np.asarray(form.coloured(image)))
        taken, filled = placement(image.size, view, form)
        flips = view.flip, view.vertical_flip
        spans.append([[image.size[axis], *taken[axis::2], *filled[axis::2], flips[axis]] for axis in (0, 1)])
    return {"pixels": torch.from_numpy(pixels), "spans": torch.tensor(spans, dtype=torch.float32)}


@torch.compiler.disable  # the padded size changes from batch to batch
def resampled(batch: dict[str, Tensor], form: ImageForm, fill: Tensor) -> Tensor:
    """(B, height, width, C), from 0 to 255."""
    pixels, spans = batch["pixels"].float(), batch["spans"]
    with torch.autocast(pixels.device.type, enabled=False):
        across, columns = _weights(spans[:, 0], pixels.shape[2], form.size[1], form.interpolation)
        down, rows = _weights(spans[:, 1], pixels.shape[1], form.size[0], form.interpolation)
        pixels = torch.einsum("bxw,bhwc->bhxc", across, pixels).add_(0.5).floor_().clamp_(0, 255)
        pixels = torch.einsum("byh,bhxc->byxc", down, pixels).add_(0.5).floor_().clamp_(0, 255)
    return torch.where(rows[:, :, None, None] & columns[:, None, :, None], pixels, fill).contiguous()


def _weights(spans: Tensor, given: int, wanted: int, interpolation: str) -> tuple[Tensor, Tensor]:
    """(B, wanted, given) weights along one axis, and (B, wanted) for whether the image reaches each position."""
    size, taken_from, taken_to, filled_from, filled_to, flip = spans[:, :, None, None].unbind(1)
    outputs = torch.arange(wanted, device=spans.device)[:, None] + 0.5
    outputs = torch.where(flip > 0, wanted - outputs, outputs)
    inputs = torch.arange(given, device=spans.device) + 0.5
    scale = (taken_to - taken_from) / (filled_to - filled_from).clamp(min=1)
    distances = (inputs - taken_from - (outputs - filled_from) * scale).abs() / scale.clamp(min=1)
    weights = KERNELS[interpolation](distances) * (inputs < size)
    reached = (outputs > filled_from) & (outputs < filled_to)
    return weights / weights.sum(2, keepdim=True).clamp(min=1e-6), reached[..., 0]
