"""The pixels that are kept of an image: enough for any of its training views, or its one view for evaluation."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.resampling import resized

_WORTH_SHRINKING = 0.9
_LEAST_SIDE = 64  # a smaller image costs nothing, so it is never resampled twice


@dataclass(frozen=True)
class ForViews:
    """RGB with a shorter side of about `least_side`, or the whole image if it has no more."""

    least_side: float

    @classmethod
    def of(cls, spec: ImageSpec, augment: Augment) -> ForViews:
        """So that the smallest crop has about as many pixels as the view."""
        share = math.sqrt(augment.scale[0]) if augment.crop == "resized" else 1
        side = max(spec.size[0] * max(spec.frame_aspect, 1), spec.size[1] / min(spec.frame_aspect, 1))
        return cls(max(math.ceil(side / share), _LEAST_SIDE))

    def keeps(self, shape: tuple[int, ...]) -> bool:
        return self.least_side >= _WORTH_SHRINKING * min(shape[:2])

    def __call__(self, image: Image.Image) -> np.ndarray:
        pixels = np.array(image)
        if self.keeps(pixels.shape):
            return pixels
        return resized(
            pixels, [round(side * self.least_side / min(image.size)) for side in pixels.shape[:2]], "bicubic"
        )

    def __str__(self) -> str:
        return "whole" if self == WHOLE else f"at {self.least_side} px"


@dataclass(frozen=True)
class ForEvaluation:
    spec: ImageSpec

    @property
    def least_side(self) -> float:
        return self.spec.least_side

    def keeps(self, shape: tuple[int, ...]) -> bool:
        return False

    def __call__(self, image: Image.Image) -> np.ndarray:
        return np.atleast_3d(np.array(self.spec.for_evaluation(image)))

    def __str__(self) -> str:
        return "at {} x {}".format(*self.spec.size)


type Sizing = ForViews | ForEvaluation

WHOLE = ForViews(math.inf)
"""What is kept of an image that a sizing `keeps`, once for all such sizings."""
