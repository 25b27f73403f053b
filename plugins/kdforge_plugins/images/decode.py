"""The one decoder, for training, evaluation and prediction."""

import struct
import warnings
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")
MOST_PIXELS = 500_000_000  # phones reach 200 million, and pixel-shift cameras 400

# Pillow's own limit is below what cameras give. It warns past its setting, and raises past twice that.
Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class BadImage(Exception):
    """The message says what is wrong with the image."""


def decode(file: BinaryIO, least_side: float = float("inf")) -> Image.Image:
    """Upright 8-bit RGB, with transparency over white, and of an animation the first frame.

    A JPEG is decoded at a half, a quarter or an eighth of its size if that leaves its shorter side `least_side`
    pixels. Its `info` has "scalable", and "reduced" if it was.
    """
    try:
        image: Image.Image = Image.open(file, formats=FORMATS)
        full_size = image.size
        if (scale := least_side / min(full_size)) <= 0.5:
            image.draft(None, (max(1, round(image.width * scale)), max(1, round(image.height * scale))))
        facts = {"scalable": image.format in ("JPEG", "MPO"), "reduced": image.size != full_size}
        image.load()
        image = upright_rgb(image)
    except UnidentifiedImageError:
        raise BadImage(f"not a readable {', '.join(FORMATS[:-1])} or {FORMATS[-1]} image") from None
    except Image.DecompressionBombError:
        raise BadImage(f"larger than the limit of {MOST_PIXELS:,} pixels") from None
    except (OSError, EOFError, IndexError, SyntaxError, TypeError, ValueError, struct.error) as error:
        raise BadImage(f"damaged ({error})") from error
    if isinstance(image, ImageFile.ImageFile):  # a format's own class may need its `info` to load again
        image = image.copy()
    image.info = {fact: True for fact, holds in facts.items() if holds}
    return image


def upright_rgb(image: Image.Image) -> Image.Image:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise BadImage("holds floating-point pixels, whose range is unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip these to white
        deep = np.asarray(image)
        if deep.min() < 0 or deep.max() > 65535:
            raise BadImage("holds pixels outside 0 to 65,535; save it with 8 or 16 bits")
        image = Image.fromarray((deep >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
