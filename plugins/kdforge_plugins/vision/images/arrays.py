"""Images that come as NumPy arrays or tensors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from kdforge import UserError

_CHANNELS = (1, 3, 4)


def is_array(item: object) -> bool:
    """Of numbers. An array of paths is only a list."""
    return isinstance(item, Tensor) or (isinstance(item, np.ndarray) and item.dtype.kind in "buif")


def is_one_picture(shape: tuple[int, ...]) -> bool:
    """(H, W), or that with channels after or before."""
    return len(shape) == 2 or (len(shape) == 3 and (shape[2] in _CHANNELS or shape[0] in _CHANNELS))


def pictures_in(array: Any) -> Iterator[Image.Image]:
    """Of one image, or of a batch."""
    if is_one_picture(array.shape):
        return iter([as_picture(array)])
    if array.ndim < 3 or not is_one_picture(array.shape[1:]):
        raise UserError(f"an array of {tuple(array.shape)} is no image, (H, W, 3) or (3, H, W), and no batch of them.")
    return map(as_picture, array)


def as_picture(array: Any) -> Image.Image:
    """From whole numbers of 8 or 16 bits, or from floats of 0 to 1."""
    if isinstance(array, Tensor):
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.ndim == 3:
        array = array if array.shape[2] in _CHANNELS else np.moveaxis(array, 0, 2)
        array = array[..., 0] if array.shape[2] == 1 else array
    if array.dtype == np.uint8 or (array.dtype == np.uint16 and array.ndim == 2):
        return Image.fromarray(array)
    white = 1 if array.dtype.kind in "fb" else 255
    if not (array.size and array.min() >= -1e-3 and array.max() <= white + 1e-3):
        raise UserError(
            f"an image of {array.dtype} should lie from 0 to {white}, and this one doesn't. Give it as it was before "
            "normalising: the student prepares it itself."
        )
    return Image.fromarray((array * (255 / white)).round().clip(0, 255).astype(np.uint8))
