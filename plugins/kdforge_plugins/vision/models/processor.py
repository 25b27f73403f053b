"""What a transformers image processor does, found by showing it pictures: its settings don't tell."""

from typing import Any

import numpy as np
from PIL import Image

from kdforge import UserError
from kdforge_plugins.vision.images.input_spec import ImageSpec, Interpolation

_RESAMPLING: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_SIDE = 512


def spec_of(processor: Any) -> tuple[ImageSpec, bool]:
    """Also whether it turns RGB into BGR."""

    def processed(image: Image.Image) -> np.ndarray:
        pixels = processor(images=image, return_tensors="pt").get("pixel_values")
        if pixels is None or pixels.shape[:-2] != (1, 3):
            raise UserError(f"its {type(processor).__name__} doesn't give plain pixels.", "model")
        return pixels[0].double().numpy()

    def flat(colour: str) -> np.ndarray:
        pixels = processed(Image.new("RGB", (_SIDE, _SIDE), colour))
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]

    black, white, red = flat("black"), flat("white"), flat("red")
    span = white - black
    is_reversed = bool(((red - black) / span).argmax() == 2)

    def ramp(width: int) -> np.ndarray:
        """What it makes of a picture that goes from 0 on the left to 1 on the right."""
        levels = (np.arange(width) + 0.5) * 255 / width
        return (
            processed(Image.fromarray(np.tile(levels.round().astype(np.uint8), (_SIDE, 1))).convert("RGB"))[1] / span[1]
        )

    square, wide = ramp(_SIDE), ramp(2 * _SIDE)
    size, share = square.shape, _share_of_width(square)
    resized, order = round(size[1] / share), slice(None, None, -1 if is_reversed else 1)
    keeps_all = wide.shape == size and _share_of_width(wide) > 0.75 * share
    return ImageSpec(
        size=size,
        interpolation=_RESAMPLING.get(getattr(processor, "resample", 3), "bicubic"),
        mean=tuple((-black / span + 0.0).round(5)[order].tolist()),
        std=tuple((1 / span).round(5)[order].tolist()),
        crop_pct=size[1] / (resized + 1e-6) if resized > size[1] and share < 0.998 else 1.0,  # rounds down to `resized`
        fit="crop" if not keeps_all else "squash" if np.ptp(wide[0]) > 0.1 else "pad",
    ), is_reversed


def _share_of_width(ramp: np.ndarray) -> float:
    row = ramp[len(ramp) // 2]
    return np.polyfit(np.arange(len(row))[2:-2], row[2:-2], 1)[0] * len(row)
