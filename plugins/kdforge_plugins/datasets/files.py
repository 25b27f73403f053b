"""Lists the files under a folder, leaving out what systems and tools drop there."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from kdforge import Facts, UserError
from kdforge_plugins.images.decode import ENDINGS, SIGNED_FORMATS, opened
from kdforge_plugins.images.sources import File, Picture, Source, with_bits

_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
# A file named so was meant as a picture, so it is reported if it can't be read, never passed over.
_COMMON_ENDINGS = tuple(
    f".{ending}"
    for ending in "jpg jpeg jpe jfif png webp bmp tif tiff gif heic heif avif jxl jp2 ppm pgm".split()  # noqa: SIM905
)
PICTURE_ENDINGS = tuple({*_COMMON_ENDINGS, *ENDINGS})


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def files_under(folder: Path) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each file's folders below `folder`, and its path, in name order. Links are followed, but never in a circle."""

    def walk(path: str, parts: tuple[str, ...], above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
        real = os.path.realpath(path)
        if real in above:
            return
        try:
            with os.scandir(path) as listing:
                entries = sorted(
                    (entry.name, _is_folder(entry), entry.is_symlink() or entry.is_file()) for entry in listing
                )
        except OSError as error:
            raise UserError(f"can't list {path}: {error.strerror}.") from error
        for name, is_folder, is_file in entries:
            if is_folder and not is_litter(name):
                yield from walk(f"{path}{os.sep}{name}", (*parts, name), (*above, real))
            elif is_file and not is_litter(name):
                yield parts, f"{path}{os.sep}{name}"

    return walk(str(folder), (), ())


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112 (`is_dir` raises on a loop)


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


def found_in[Found](item: str | os.PathLike[str], find: Callable[[Path], list[Found]], noun: str) -> list[Found]:
    """What `find` makes of a path that `predict` was given."""
    if not Path(item).exists():
        raise UserError(f"{item} does not exist.")
    if not (found := find(Path(item))):
        raise UserError(f"{item} holds no {noun}.")
    return found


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
