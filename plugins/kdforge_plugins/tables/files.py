"""Lists the files under a folder, leaving out what systems and tools drop there."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from kdforge import UserError

_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}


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


def found_in[Found](
    item: str | os.PathLike[str], find: Callable[[Path], Iterable[Found]], noun: str
) -> Iterator[Found]:
    """What `find` makes of a path that `predict` was given."""
    if not Path(item).exists():
        raise UserError(f"{item} does not exist.")
    found = iter(find(Path(item)))
    if not (first := list(islice(found, 1))):
        raise UserError(f"{item} holds no {noun}.")
    return chain(first, found)


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_ino}:{status.st_mtime_ns}:{status.st_ctime_ns}"
