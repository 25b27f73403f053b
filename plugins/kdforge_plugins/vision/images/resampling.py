"""Resizes and flips a batch of crops, on any device.

Two matrix products apply the weights that Pillow would. A CPU does large crops faster one by one, with torch's kernel
for bytes. Both agree with Pillow to rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.threads import mapped

_THUMBNAIL_SIDE = 64  # up to here the pixels around a crop are a real share of what the filter reads
_MOST_SHRINKING = 3  # a crop with a side so many times the view's is resized before it is sent anywhere
_WEIGHT_STEPS = 1024  # half precision holds these, and sums of them come out the same in any order


class Span(NamedTuple):
    """Along one axis: the pixels that are taken, and those of the view that they fill. The rest is padding."""

    start: int
    end: int
    filled_start: int
    filled_end: int
    flip: bool = False

    @property
    def filled(self) -> int:
        return self.filled_end - self.filled_start


class Crop(NamedTuple):
    """`pixels`: (H, W, channels) bytes."""

    pixels: np.ndarray
    down: Span
    across: Span

    @property
    def is_thumbnail(self) -> bool:
        return max(self.pixels.shape[:2]) <= _THUMBNAIL_SIDE

    def cut_out(self) -> Crop:
        down, across = (span._replace(start=0, end=span.end - span.start) for span in (self.down, self.across))
        return Crop(self.pixels[self.down.start : self.down.end, self.across.start : self.across.end], down, across)


@dataclass(frozen=True)
class Taps:
    """Along one axis, for each of (B, wanted) positions: the first pixel that it reads, and its (taps,) weights."""

    given: int
    firsts: np.ndarray
    weights: np.ndarray

    def matrices(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """(B, wanted, given)."""
        firsts, weights = (on_device(part, device) for part in (self.firsts, self.weights))
        read = (firsts[..., None] + torch.arange(weights.shape[2], device=device)).clamp_(max=self.given - 1)
        matrices = torch.zeros(*firsts.shape, self.given, device=device, dtype=dtype)
        return matrices.scatter_add_(2, read, weights.to(dtype)).div_(_WEIGHT_STEPS)


@dataclass(frozen=True)
class Packing:
    """Where each of (B, height) rows of pixels starts in a flat tensor of bytes, and how they are resampled."""

    row_starts: np.ndarray
    down: Taps
    across: Taps
    has_padding: bool


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def resized(pixels: np.ndarray, size: Sequence[int], interpolation: str) -> np.ndarray:
    is_nearest = interpolation == "nearest"
    maps = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    maps = F.interpolate(maps, size, mode="nearest-exact" if is_nearest else interpolation, antialias=not is_nearest)
    return maps[0].permute(1, 2, 0).numpy()


def on_host(crops: Sequence[Crop], spec: ImageSpec) -> Tensor:
    """(B, height, width, channels) bytes."""
    batch = np.empty((len(crops), *spec.size, spec.channels), np.uint8)
    if small := [number for number, crop in enumerate(crops) if crop.is_thumbnail]:
        batch[small] = resampled(*packed([crops[number] for number in small], spec), spec).numpy()
    large = [(crop, view) for crop, view in zip(crops, batch, strict=True) if not crop.is_thumbnail]
    threads = min(torch.get_num_threads(), len(large))

    def draw_share(first: int) -> None:
        for crop, view in large[first::threads]:
            _draw(crop.cut_out(), view, spec)

    mapped(draw_share, range(threads))
    return torch.from_numpy(batch)


def _draw(crop: Crop, view: np.ndarray, spec: ImageSpec) -> None:
    pixels, down, across = crop
    if (down.filled, across.filled) == spec.size:
        drawn = resized(pixels, spec.size, spec.interpolation)
    else:
        drawn = np.full_like(view, spec.fill)
        if down.filled and across.filled:
            filled = drawn[down.filled_start : down.filled_end, across.filled_start : across.filled_end]
            filled[:] = resized(pixels, filled.shape[:2], spec.interpolation)
    if across.flip:  # torch has a quick kernel only for this layout
        drawn = torch.from_numpy(drawn)[None].permute(0, 3, 1, 2).flip(3)[0].permute(1, 2, 0).numpy()
    view[:] = drawn[::-1] if down.flip else drawn


def packed(crops: Sequence[Crop], spec: ImageSpec) -> tuple[Tensor, Packing]:
    """The pixels that the views read, end to end, so that no padding is sent to the device."""
    crops = [crop if crop.is_thumbnail else _compact(crop.cut_out(), spec) for crop in crops]
    shapes = np.array([crop.pixels.shape for crop in crops])
    (height, width, channels), sizes = shapes.max(0).clip(min=1), shapes.prod(1)
    starts = sizes.cumsum() - sizes
    flat = np.empty(sizes.sum() + width * channels, np.uint8)  # the last row is read as widely as the widest
    for crop, start, size in zip(crops, starts.tolist(), sizes.tolist(), strict=True):
        flat[start : start + size].reshape(crop.pixels.shape)[:] = crop.pixels
    row_starts = (starts[:, None] + np.arange(height) * shapes[:, 1:2] * channels).clip(max=sizes.sum())
    down = _taps([(crop.pixels.shape[0], crop.down) for crop in crops], int(height), spec.size[0], spec)
    across = _taps([(crop.pixels.shape[1], crop.across) for crop in crops], int(width), spec.size[1], spec)
    has_padding = any((crop.down.filled, crop.across.filled) != spec.size for crop in crops)
    return torch.from_numpy(flat), Packing(row_starts, down, across, has_padding)


def _compact(crop: Crop, spec: ImageSpec) -> Crop:
    """One long crop would make the products long for the whole batch."""
    if all(side <= _MOST_SHRINKING * wanted for side, wanted in zip(crop.pixels.shape, spec.size, strict=False)):
        return crop
    view = np.empty((*spec.size, spec.channels), np.uint8)
    _draw(crop, view, spec)
    return Crop(view, *(Span(0, side, 0, side) for side in spec.size))


def resampled(flat: Tensor, packing: Packing, spec: ImageSpec) -> Tensor:
    """(B, height, width, channels) bytes, on the device of `flat`."""
    device, channels, width = flat.device, spec.channels, packing.across.given
    dtype = torch.float16 if flat.is_cuda else torch.float32
    rows = flat.unfold(0, width * channels, 1)[on_device(packing.row_starts, device)]
    down, across = (taps.matrices(device, dtype) for taps in (packing.down, packing.across))
    with torch.autocast(device.type, enabled=False):
        planes = rows.unflatten(2, (width, channels)).transpose(2, 3).to(dtype, memory_format=torch.contiguous_format)
        planes = (planes.flatten(1, 2) @ across.mT).round_().clamp_(0, 255)
        planes = (down @ planes.view(len(rows), -1, channels * spec.size[1])).round_().clamp_(0, 255)
    views = planes.unflatten(2, (channels, -1)).transpose(2, 3).to(torch.uint8, memory_format=torch.contiguous_format)
    if not packing.has_padding:
        return views
    is_filled = down.any(2)[:, :, None, None] & across.any(2)[:, None, :, None]
    return torch.where(is_filled, views, on_device(np.array(spec.fill, np.uint8), device))


def _taps(spans: list[tuple[int, Span]], given: int, wanted: int, spec: ImageSpec) -> Taps:
    each = [_weights(length, span, wanted, spec.resample) for length, span in spans]
    weights = np.zeros((len(each), wanted, max(own.shape[1] for _, own in each)), np.int16)
    for padded, (_, own) in zip(weights, each, strict=True):
        padded[:, : own.shape[1]] = own
    return Taps(given, np.stack([firsts for firsts, _ in each]), weights)


@lru_cache(8192)
def _weights(given: int, span: Span, wanted: int, resample: Image.Resampling) -> tuple[np.ndarray, np.ndarray]:
    """Read off Pillow, by having it resize the identity matrix."""
    dense = np.zeros((wanted, max(given, 1)), np.float32)
    if span.filled and span.end > span.start:
        identity = Image.fromarray(np.eye(given, dtype=np.float32))
        box = (0, span.start, given, span.end)
        dense[span.filled_start : span.filled_end] = np.asarray(identity.resize((given, span.filled), resample, box))
    # Rounded by way of their running sums, they still add up to one.
    steps = np.diff((dense.cumsum(1) * _WEIGHT_STEPS).round(), prepend=0).astype(np.int16)[:: -1 if span.flip else 1]
    positions, read = steps.nonzero()
    firsts = (steps != 0).argmax(1)
    taps = read - firsts[positions]
    weights = np.zeros((wanted, taps.max(initial=0) + 1), np.int16)
    weights[positions, taps] = steps[positions, read]
    return firsts.astype(np.int32), weights
