"""Between sharp pictures, their small versions, and what a model predicts."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_STRIP = 64  # rows


@dataclass(frozen=True)
class EnlargerSpec:
    """Input is (B, H, W, 3) bytes, of any size. The prediction is (B, 3, scale · H, scale · W), from 0 to 1."""

    scale: int


def _resized(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BICUBIC))


def shrunk(picture: np.ndarray, scale: int) -> np.ndarray:
    return _resized(picture, picture.shape[0] // scale, picture.shape[1] // scale)


def bicubic(picture: np.ndarray, scale: int) -> np.ndarray:
    """What enlarging with no model makes of a sharp picture's small version."""
    return _resized(shrunk(picture, scale), *picture.shape[:2])


def as_floats(pictures: Tensor) -> Tensor:
    return pictures.movedim(-1, -3) / 255


def as_bytes(predictions: Tensor) -> np.ndarray:
    """A strip at a time, since a whole photograph in floats takes gigabytes."""
    strips = predictions.detach().movedim(-3, -1).split(_STRIP, -3)
    return torch.cat([(255 * strip).round_().clamp_(0, 255).to(torch.uint8) for strip in strips], -3).cpu().numpy()
