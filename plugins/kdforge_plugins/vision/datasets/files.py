"""Which files are images."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from kdforge import Facts
from kdforge_plugins.tables.files import files_under, found_in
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


def given_images(items: Iterable[Any], facts: Facts) -> list[Source]:
    """The images in these files, folders and Pillow images, for a student with these facts."""

    def at(path: Path) -> list[str]:
        return [file for _, file in images_under(path)] if path.is_dir() else [str(path)]

    sources: list[Source] = []
    for item in items:
        if isinstance(item, Image.Image):
            sources.append(Picture(item, f"image {len(sources)}"))
        else:
            sources += map(File, found_in(item, at, "images"))
    return with_bits(sources, facts)
