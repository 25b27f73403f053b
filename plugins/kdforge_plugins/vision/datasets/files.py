"""Which files are images."""

import os
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

from PIL import Image

from kdforge import Facts, UserError
from kdforge_plugins.tables.files import files_under, found_in
from kdforge_plugins.vision.images.arrays import is_array, pictures_in
from kdforge_plugins.vision.images.decode import ENDINGS, SIGNED_FORMATS, opened
from kdforge_plugins.vision.images.sources import File, Picture, Source, with_bits

# A file named so was meant as a picture, so it is reported if it can't be read, never passed over.
_COMMON_ENDINGS = tuple(
    f".{ending}"
    for ending in "jpg jpeg jpe jfif png webp bmp tif tiff gif heic heif avif jxl jp2 ppm pgm".split()  # noqa: SIM905
)


PICTURE_ENDINGS = tuple({*_COMMON_ENDINGS, *ENDINGS})


def is_image(path: str) -> bool:
    """By its ending, or else by its first bytes."""
    if path.lower().endswith(PICTURE_ENDINGS):
        return True
    try:
        with opened(path, SIGNED_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False


def in_common_formats(path: str) -> bool:
    return path.lower().endswith(_COMMON_ENDINGS) or not path.lower().endswith(PICTURE_ENDINGS)


def images_under(folder: Path) -> list[tuple[tuple[str, ...], str]]:
    return [(parts, path) for parts, path in files_under(folder) if is_image(path)]


def starts_with_images(folder: Path) -> bool:
    """Whether there is one among its first files, which is enough to tell a layout by."""
    return any(path.lower().endswith(PICTURE_ENDINGS) for _, path in islice(files_under(folder), 10_000))


def images_in(items: Any) -> Iterator[Source]:
    """Those in files, folders, Pillow images and arrays, or in an iterable of such things."""
    is_many = isinstance(items, Iterable) and not isinstance(items, str | os.PathLike) and not is_array(items)
    numbers = count()
    for item in items if is_many else [items]:
        if isinstance(item, Source):
            yield item
        elif isinstance(item, Image.Image) or is_array(item):
            for picture in pictures_in(item) if is_array(item) else [item]:
                yield Picture(picture, f"image {next(numbers)}")
        elif isinstance(item, str | os.PathLike):
            yield from map(File, found_in(item, _image_files, "images"))
        else:
            raise UserError(f"{item!r:.80} is no image, array, file or folder.")


def _image_files(path: Path) -> Iterable[str]:
    return (file for _, file in files_under(path) if is_image(file)) if path.is_dir() else [str(path)]


def given_images(items: Iterable[Any], facts: Facts) -> list[Source]:
    """`images_in` them, for a student with these facts."""
    return with_bits(list(images_in(items)), facts)
