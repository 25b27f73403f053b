"""What is done to views once they have their size: (B, ..., H, W, channels) bytes, changed in place on any device."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from kdforge_plugins.vision.images.augment import Augment, Box, Mix, View, in_pixels
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.resampling import on_device

_LUMA = {1: (1.0,), 3: (0.299, 0.587, 0.114)}
_JITTERS = ("brightness_factor", "contrast_factor", "saturation_factor")
_CPU_CHUNK_NUMBERS = 2**18  # which stay in the cache from one pass to the next


def draw_jitter(augment: Augment, views: Sequence[View]) -> np.ndarray:
    """(B, 3, 3): for each of three changes in turn, the shares of the pixel, the picture's mean grey and its own."""
    shares = np.zeros((len(views), 3, 3), np.float32)
    for own, drawn in zip(shares, _colour_draws(augment, views), strict=True):
        for turn, kind in enumerate(kind for kind in drawn["fn_idx"].tolist() if kind < len(_JITTERS)):
            own[turn, kind] = 1 - drawn[_JITTERS[kind]]
            own[turn, 0] = drawn[_JITTERS[kind]]
    return shares


def jitter(views: Tensor, shares: np.ndarray) -> None:
    """Brightness, contrast and saturation are each a blend: with black, with the mean grey, and with grey."""
    luma = on_device(np.array(_LUMA[views.shape[-1]], np.float32), views.device)
    for chunk, turns in zip(*_chunks(views, on_device(shares, views.device)), strict=True):
        planes = chunk.movedim(-1, 1).to(torch.float32, memory_format=torch.contiguous_format)
        for own, of_mean, of_grey in turns.permute(1, 2, 0)[..., None, None, None]:
            grey = (planes * luma[:, None, None]).sum(1, keepdim=True).round_()
            mean = grey.long().sum((2, 3), keepdim=True).div(grey[0].numel()).round_()  # exact, in any order
            planes.mul_(own).add_(grey.mul_(of_grey).add_(mean * of_mean)).clamp_(0, 255).round_()
        chunk.copy_(planes.movedim(1, -1))


def apply_policy(batch: Tensor, views: Sequence[View], spec: ImageSpec, augment: Augment) -> None:
    """On a CPU only: torchvision's policies take one picture at a time."""
    for pixels, _ in zip(batch.numpy(), _colour_draws(augment, views), strict=True):
        image = Image.fromarray(pixels[..., 0] if spec.channels == 1 else pixels)
        image = image.resize(spec.frame_size[::-1], spec.resample)  # a rotation must act on the frame's own shape
        image = _policy(augment, spec.fill)(image).resize(spec.size[::-1], spec.resample)
        pixels[:] = np.asarray(image).reshape(pixels.shape)


def erase(views: Tensor, boxes: Sequence[Box | None], spec: ImageSpec) -> None:
    fill = on_device(np.array(spec.fill, np.uint8), views.device)
    for view, box in zip(views, boxes, strict=True):
        if box:
            _inside(view, box).copy_(fill)


def mix(views: Tensor, partners: Tensor, mixes: Sequence[Mix]) -> None:
    if not all(each.box for each in mixes):
        taken = on_device(np.array([0 if each.box else 1 - each.own for each in mixes], np.float32), views.device)
        for own, other, share in zip(*_chunks(views, partners, taken.view(-1, *[1] * (views.ndim - 1))), strict=True):
            own.copy_(own.float().lerp_(other.float(), share).round_())
    for own, other, each in zip(views, partners, mixes, strict=True):
        if each.box:
            _inside(own, each.box).copy_(_inside(other, each.box))


def _inside(view: Tensor, box: Box) -> Tensor:
    left, top, right, bottom = in_pixels(box, view.shape[-2], view.shape[-3])
    return view[..., top:bottom, left:right, :]


def _chunks(views: Tensor, *beside: Tensor) -> list[tuple[Tensor, ...]]:
    size = max(1, _CPU_CHUNK_NUMBERS // views[0].numel()) if views.is_cpu else len(views)
    return [part.split(size) for part in (views, *beside)]


def _colour_draws(augment: Augment, views: Sequence[View]) -> Iterator[dict[str, Any]]:
    """Each view's jitter. Until the next, torch's one generator is lent the view's seed, so this is not for threads."""
    jittering = v2.ColorJitter(augment.jitter, augment.jitter, augment.jitter)
    with torch.random.fork_rng(devices=[]):
        for view in views:
            torch.default_generator.manual_seed(view.colour_seed)
            yield jittering.make_params([]) if augment.jitter else {}


class _TrivialAugment(v2.TrivialAugmentWide):
    """torchvision's shifts by up to 32 pixels at any size. This shifts by the share of the side that 32 is of 224."""

    _AUGMENTATION_SPACE = v2.TrivialAugmentWide._AUGMENTATION_SPACE | {
        "TranslateX": (lambda bins, height, width: torch.linspace(0, width / 7, bins), True),
        "TranslateY": (lambda bins, height, width: torch.linspace(0, height / 7, bins), True),
    }


@cache
def _policy(augment: Augment, fill: tuple[int, ...]) -> v2.Transform:
    common: dict[str, Any] = {"interpolation": v2.InterpolationMode.BILINEAR, "fill": fill}
    if augment.policy == "randaugment":
        return v2.RandAugment(magnitude=augment.magnitude, **common)
    if augment.policy == "augmix":
        return v2.AugMix(severity=max(1, augment.magnitude // 3), **common)
    return _TrivialAugment(**common)
