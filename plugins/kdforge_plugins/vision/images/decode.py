"""The one decoder, for training, evaluation and prediction."""

import importlib.util
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from kdforge_plugins.vision.images.profiles import in_srgb

VERSION = 2  # of all that is stored about images: raise it whenever a file would give other pixels or other hashes
MOST_PIXELS = 500_000_000  # phones reach 200 million, and pixel-shift cameras 400

if importlib.util.find_spec("pillow_heif"):
    importlib.import_module("pillow_heif").register_heif_opener()
Image.init()
_NOT_PIXELS = ("EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG")  # Pillow needs another program for these
_USUAL = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "JPEG2000")
SIGNED_FORMATS = tuple(name for name in _USUAL if name in Image.OPEN)
"""Those that a file's first bytes tell for sure."""

FORMATS = (*SIGNED_FORMATS, *(name for name in Image.ID if name not in (*_USUAL, *_NOT_PIXELS)))
ENDINGS = tuple(ending for ending, name in Image.registered_extensions().items() if name in (*FORMATS, "MPO"))


class BadImage(Exception):
    """The message says what is wrong with the image."""


class _RaisedLimit:
    """Pillow's limit is below what cameras give. It is a global, so it is raised only while some thread reads."""

    def __init__(self) -> None:
        self._lock, self._readers, self._before = threading.Lock(), 0, Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, 2 * MOST_PIXELS
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                Image.MAX_IMAGE_PIXELS = self._before


_RAISED_LIMIT = _RaisedLimit()


@contextmanager
def opened(file: str | BinaryIO, formats: tuple[str, ...] = FORMATS) -> Iterator[ImageFile.ImageFile]:
    with _RAISED_LIMIT, Image.open(file, formats=formats) as image:
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        yield image


def decode(file: BinaryIO, least_side: float = float("inf"), bits: int = 0, uses_profile: bool = True) -> Image.Image:
    """Upright 8-bit sRGB, with transparency over white, and of an animation the first frame.

    A JPEG is decoded at a half, a quarter or an eighth of its size if that leaves its shorter side `least_side`
    pixels. Its `info` has "scalable", and "reduced" if it was. `bits` is as for `upright_rgb`.
    """
    try:
        with opened(file) as stored:
            full_size, is_deep_colour = stored.size, _other_byte(stored.tile[0].args if stored.tile else "")
            if (scale := least_side / min(full_size)) <= 0.5:
                stored.draft(None, (max(1, round(stored.width * scale)), max(1, round(stored.height * scale))))
            facts = {"scalable": stored.format in ("JPEG", "MPO"), "reduced": stored.size != full_size}
            stored.load()
            if not uses_profile:
                stored.info.pop("icc_profile", None)
            image = upright_rgb(stored, bits, _low_bytes(file) if is_deep_colour else None)
            image = image.copy() if image is stored else image  # a format's own class may need its file again
    except UnidentifiedImageError:
        file.seek(0)
        is_heic = file.read(12)[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1") and "HEIF" not in FORMATS
        raise BadImage('is HEIC, which needs kdforge\'s "heic" extra' if is_heic else "not a readable image") from None
    except Image.DecompressionBombError:
        raise BadImage(f"larger than the limit of {MOST_PIXELS:,} pixels") from None
    except (
        OSError,
        EOFError,
        IndexError,
        NotImplementedError,
        RuntimeError,
        SyntaxError,
        TypeError,
        ValueError,
        struct.error,
    ) as error:
        raise BadImage(f"damaged ({error})") from error
    image.info = {fact: value for fact, value in (facts | {"bits": image.info.get("bits")}).items() if value}
    return image


def upright_rgb(image: Image.Image, bits: int = 0, low_bytes: Image.Image | None = None) -> Image.Image:
    """Of 16-bit pixels, white is the largest value of `bits` bits, or with 0 of as many as the image uses.

    Its `info` then has that number, as "bits".
    """
    declared = 12 if getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample) == (12,) else 8
    image, used, profile = _upright(image), 0, image.info.get("icc_profile")
    if image.mode == "F":
        raise BadImage("holds floating-point pixels, whose range is unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I") or low_bytes:  # Pillow's own conversion would clip these to white
        deep = np.asarray(image)
        if low_bytes:
            deep = (deep.astype(np.uint16) << 8 | np.asarray(_upright(low_bytes)))[..., :3]
        if deep.min() < 0 or deep.max() > 65535:
            raise BadImage("holds pixels outside 0 to 65,535; save it with 8 or 16 bits")
        alpha = image.getchannel("A") if image.mode == "RGBA" else None
        if (clear := image.info.get("transparency")) is not None:
            is_opaque = np.atleast_3d(deep != clear).any(2)
            deep, alpha = (deep.T * is_opaque.T).T, Image.fromarray(is_opaque)
        used = max(declared, int(deep.max()).bit_length())
        image = Image.fromarray((deep >> (bits or used) - 8).clip(max=255).astype(np.uint8))
        if alpha:
            image.putalpha(alpha)
    image = in_srgb(image, profile) if profile else image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    image.info["bits"] = used
    return image


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 else image


def _low_bytes(file: BinaryIO) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour. Read in the other byte order, a file gives the low one."""
    file.seek(0)
    with opened(file) as image:
        image.tile = [tile._replace(args=_other_byte(tile.args)) for tile in image.tile]
        image.load()
        return image


def _other_byte(arguments: Any) -> Any:
    """A decoder's arguments with the other byte order, or None if it doesn't read 16-bit colour."""
    mode = arguments[0] if isinstance(arguments, tuple) else arguments
    if not (isinstance(mode, str) and re.fullmatch("RGBA?;16[BLN]", mode)):
        return None
    other = mode[:-1] + ("L" if mode[-1] == "B" else "B")
    return (other, *arguments[1:]) if isinstance(arguments, tuple) else other
