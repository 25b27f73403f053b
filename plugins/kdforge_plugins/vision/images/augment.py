"""Augmentation. Every choice is drawn from the view's own seed and is relative to the frame, so that it holds for
any model's size."""

import math
import random
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, where the frame runs from 0 to 1."""

Corners = tuple[int, int, int, int]
"""The same in pixels."""


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError("should be [least, most], in that order.")
    return ends


Probability = Annotated[float, Field(ge=0, le=1)]
Portion = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class Augment:
    crop: Annotated[Literal["resized", "padded", "none"], "a random part of the image, a random shift, or neither"] = (
        "resized"
    )
    scale: Annotated[tuple[Portion, Portion], AfterValidator(_rising), "a resized crop's share of the area"] = (
        0.5,
        1.0,
    )
    ratio: Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_rising), "its stretch"] = (0.75, 1.333)
    padding: Annotated[float, Field(ge=0, lt=0.5), "a padded crop's largest shift, as a share of the side"] = 0.125
    flip: Annotated[bool, "mirror half of the views; turn it off for text and digits"] = True
    vertical_flip: bool = False
    jitter: Annotated[Probability, "strength of brightness, contrast and saturation changes"] = 0.0
    policy: Literal["none", "randaugment", "trivialaugment", "augmix"] = "none"
    magnitude: Annotated[int, Field(ge=0, le=30), "of RandAugment; AugMix takes a third of it"] = 9
    erase: Annotated[Probability, "chance of blanking a rectangle"] = 0.0
    mixup: Annotated[NonNegativeFloat, "alpha of mixup; 0 is off"] = 0.0
    cutmix: Annotated[NonNegativeFloat, "alpha of CutMix; 0 is off. With both, each takes half of the views"] = 0.0
    mix_every: Annotated[PositiveInt, "mix only the last of each this many views"] = 1

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


@dataclass(frozen=True, slots=True)
class View:
    """One sample's choices. `slide` places the frame along an image that is longer than it."""

    box: Box
    slide: float
    flip: bool
    vertical_flip: bool
    colour_seed: int
    erased: Box | None


@dataclass(frozen=True, slots=True)
class Mix:
    """`own` is the sample's share of the result. CutMix takes the partner's `box`; mixup blends everywhere."""

    partner_draw: float
    own: float
    box: Box | None


def draw_view(augment: Augment, seed: str) -> View:
    draw = random.Random(seed)
    box, slide = (0.0, 0.0, 1.0, 1.0), 0.5
    if augment.crop == "resized":
        box, slide = _rectangle(draw, augment.scale, augment.ratio), draw.random()
    elif augment.crop == "padded":
        x, y = (draw.uniform(-augment.padding, augment.padding) for _ in range(2))
        box = (x, y, x + 1, y + 1)
    flip, vertical_flip = draw.random() < 0.5 and augment.flip, draw.random() < 0.5 and augment.vertical_flip
    colour_seed = int(draw.random() * 2**53)
    erased = _rectangle(draw, (0.02, 1 / 3), (0.3, 3.3)) if draw.random() < augment.erase else None
    return View(box, slide, flip, vertical_flip, colour_seed, erased)


def draw_mix(augment: Augment, seed: str) -> Mix:
    draw = random.Random(f"{seed}/mix")
    cut = draw.random() < 0.5 if augment.mixup and augment.cutmix else bool(augment.cutmix)
    alpha = augment.cutmix if cut else augment.mixup
    taken = draw.betavariate(alpha, alpha)
    taken = min(taken, 1 - taken)  # so that a view is always mostly its own sample
    return Mix(draw.random(), 1 - taken, _rectangle(draw, (taken, taken), (1, 1)) if cut else None)


def _rectangle(draw: random.Random, areas: tuple[float, float], ratios: tuple[float, float]) -> Box:
    area, ratio = draw.uniform(*areas), math.exp(draw.uniform(*map(math.log, ratios)))
    width = min(max(math.sqrt(area * ratio), area), 1)  # the stretch gives way, so that the area stays as drawn
    height = area / width if width else 0
    left, top = draw.uniform(0, 1 - width), draw.uniform(0, 1 - height)
    return left, top, left + width, top + height


def in_pixels(box: Box, width: int, height: int) -> Corners:
    return round(box[0] * width), round(box[1] * height), round(box[2] * width), round(box[3] * height)
