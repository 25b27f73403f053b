"""How one model takes its images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from PIL import Image
from timm.data import create_transform, str_to_pil_interp
from torchvision.transforms import Compose

Fit = Literal["crop", "pad", "squash"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
TIMM_CROP_MODES: dict[Fit, str] = {"crop": "center", "pad": "border", "squash": "squash"}

_LONGEST = 16  # times its shorter side, beyond which an image is cut down first
_OVERSAMPLING = 2  # a JPEG decoded at this many times the final size resizes much as the full one does


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """`size` is (height, width). The frame is the part of an image, padded if need be, that fills the input.

    `frame_aspect` is the frame's width over its height. A teacher takes its student's, so both see the same thing.
    `view_size` stands in for `size` on training views, and is no part of a saved model.
    """

    size: tuple[int, int]
    interpolation: Interpolation = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_pct: float = 1.0
    fit: Fit = "crop"
    frame_aspect: float = 1.0
    view_size: tuple[int, int] | None = None

    @property
    def for_views(self) -> ImageSpec:
        return replace(self, size=self.view_size, view_size=None) if self.view_size else self

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def frame_size(self) -> tuple[int, int]:
        """The input's height, and the width at which the frame is not stretched."""
        return self.size[0], max(1, round(self.size[0] * self.frame_aspect))

    @property
    def fill(self) -> tuple[int, ...]:
        """The colour of padding, which normalises to zero."""
        return tuple(round(255 * min(mean, 1)) for mean in self.mean)

    @property
    def resample(self) -> Image.Resampling:
        return str_to_pil_interp(self.interpolation)

    @property
    def least_side(self) -> float:
        """The pixels that evaluation needs on an image's shorter side."""
        return _OVERSAMPLING * max(self.size) / self.crop_pct

    def coloured(self, image: Image.Image) -> Image.Image:
        return image.convert("L") if self.channels == 1 else image

    def for_evaluation(self, image: Image.Image) -> Image.Image:
        framed = _timm_evaluation(self)(self.coloured(self._not_too_long(image)))
        return framed.resize(self.size[::-1], self.resample) if framed.size != self.size[::-1] else framed

    def _not_too_long(self, image: Image.Image) -> Image.Image:
        """timm enlarges all of an image before it crops, which takes gigabytes for a thin one."""
        width, height = image.size
        longest = _LONGEST * min(width, height) * max(self.frame_aspect, 1 / self.frame_aspect)
        if self.fit == "squash" or max(width, height) <= longest:
            return image
        if self.fit == "pad":  # where it would shrink the shorter side to nothing
            side = min(self.frame_size)
            is_lost = min(width, height) * side < max(width, height)
            return image.resize((side, 1) if width > height else (1, side), self.resample) if is_lost else image
        left, top = (int(max(0, side - longest) // 2) for side in image.size)
        return image.crop((left, top, width - left, height - top))


@cache
def _timm_evaluation(spec: ImageSpec) -> Callable[[Image.Image], Image.Image]:
    """timm's own resize and crop, so that a saved student scores the same under plain timm."""
    steps = create_transform(
        spec.frame_size,
        interpolation=spec.interpolation,
        mean=spec.mean,
        crop_pct=spec.crop_pct,
        crop_mode=TIMM_CROP_MODES[spec.fit],
        normalize=False,
    )
    return Compose(steps.transforms[:-1])  # all but the conversion to a tensor
