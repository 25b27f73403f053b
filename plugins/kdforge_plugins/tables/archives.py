"""A .zip or .tar file stands for the folder inside it, which is unpacked into the cache once."""

import lzma
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

from filelock import FileLock

from kdforge import Console, UserError, cache_folder, digest
from kdforge_plugins.tables.files import is_litter, stamp_of
from kdforge_plugins.tables.rows import SPLITS, split_in_name

MOST_BYTES, MOST_FILES = 500_000_000_000, 5_000_000
_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


def is_archive(path: Path) -> bool:
    return (
        path.name.lower().endswith(_ENDINGS)
        and path.is_file()
        and not (path.suffix.lower() == ".tar" and is_shard(path))
    )


def unpacked(path: Path) -> Path:
    """Any other path is returned as it is."""
    if not is_archive(path):
        return path
    folder = cache_folder() / "kdforge-unpacked" / digest(path.resolve(), stamp_of(path.stat()))
    if not folder.is_dir():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                _unpack(path, folder)
        except (
            OSError,
            EOFError,
            RuntimeError,
            tarfile.TarError,
            zipfile.BadZipFile,
            zlib.error,
            lzma.LZMAError,
        ) as error:
            raise UserError(f"can't unpack {path} into {folder.parent}: {error}", "path") from error
    inside = [entry for entry in folder.iterdir() if not is_litter(entry.name)]
    is_wrapped = len(inside) == 1 and inside[0].is_dir() and split_in_name(inside[0].name, SPLITS) in (None, "train")
    return inside[0] if is_wrapped else folder


def _unpack(path: Path, folder: Path) -> None:
    if folder.is_dir():  # by another process, while this one waited
        return
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    Console().note(f"Unpacking {path}")
    try:
        if path.suffix.lower() == ".zip":  # zipfile keeps every name inside, and no file past its declared size
            with _opened_zip(path) as archive:
                list(_within_limits(archive.infolist(), path, draft))
                archive.extractall(draft)
        else:
            with tarfile.open(path) as tar:
                tar.extractall(draft, _within_limits(tar, path, draft), filter="data")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _opened_zip(path: Path) -> zipfile.ZipFile:
    """macOS writes UTF-8 names without saying so."""
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)


def _within_limits[Member: (zipfile.ZipInfo, tarfile.TarInfo)](
    members: Iterable[Member], path: Path, target: Path
) -> Iterator[Member]:
    free, total = shutil.disk_usage(target).free, 0
    for count, member in enumerate(members, 1):
        total += member.file_size if isinstance(member, zipfile.ZipInfo) else member.size
        if count > MOST_FILES or total > MOST_BYTES:
            limits = f"{MOST_FILES:,} files and {MOST_BYTES / 1e9:g} GB"
            raise UserError(f"{path} holds more than the limits of {limits}. Unpack it yourself.", "path")
        if total > 0.9 * free:
            raise UserError(f"{path} would fill the disk at {target.parent}. Unpack it elsewhere.", "path")
        yield member


def is_shard(tar: Path) -> bool:
    """WebDataset keeps each sample's parts side by side under one name. Any other .tar is an archive of a folder."""
    with suppress(OSError, tarfile.TarError), tarfile.open(tar) as archive:
        keys = [os.path.splitext(member.name)[0] for member in islice(archive, 100) if member.isfile()]  # noqa: PTH122
        return 3 * sum(first == second for first, second in pairwise(keys)) > len(keys)
    return False
