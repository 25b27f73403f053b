"""Loads splits with Hugging Face `datasets`, from its hub or from local shards."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kdforge import Console, UserError, cache_folder, digest, require
from kdforge_plugins.tables.files import files_under, stamp_of
from kdforge_plugins.tables.rows import SPLITS, SPLITS_WITH_DEV, UNLABELLED, split_in_name
from kdforge_plugins.tables.table_file import as_cell

BUILDERS = {".parquet": "parquet", ".tar": "webdataset"}


def has_parquet(folder: Path) -> bool:
    return any(next(folder.glob(f"{depth}*.parquet"), None) for depth in ("", "*/"))


def cells_of(part: Any, column: str) -> list[str]:
    """As a table would hold them, with classes by name. By the library's convention, a negative class is no label."""
    values, feature = part.data.column(column).to_pylist(), part.features[column]
    if names := getattr(feature, "names", None):
        values = [None if value is None or value < 0 else names[value] for value in values]
    elif names := getattr(getattr(feature, "feature", None), "names", None):
        values = [each and [names[value] for value in each] for each in values]
    return list(map(as_cell, values))


def parts_of(
    name: str | None, config: str | None, path: Path | None, console: Console, plainly: bool
) -> Iterator[tuple[str, Any]]:
    """The splits with the usual names, or else with those in their names. `plainly`: only the first, and no "dev"."""
    if bool(name) == bool(path):
        raise UserError("give either `name`, for the hub, or `path`, for local files.")
    splits = SPLITS if plainly else SPLITS_WITH_DEV
    parts = _load(name, config, path, console, splits)
    named = {splits.get(split.lower()) for split in parts} | {None}
    for split, part in parts.items():
        if split.lower() in (*splits, *UNLABELLED) or not (plainly or split_in_name(split, splits) in named):
            yield split, part
        else:
            console.note(f'Not using the split "{split}".')


def _load(
    name: str | None, config: str | None, path: Path | None, console: Console, splits: dict[str, str]
) -> dict[str, Any]:
    library = require("datasets", "datasets")
    hushes = not console.is_terminal and not library.are_progress_bars_disabled()
    if hushes:
        library.disable_progress_bars()
    try:
        if path is None:
            return dict(library.load_dataset(name, config))
        # The library's own cache would miss a file that was replaced and given its old time.
        return {
            split: library.load_dataset(
                BUILDERS[Path(files[0]).suffix.lower()],
                data_files=[glob.escape(file) for file in files],
                split="train",
                cache_dir=str(
                    cache_folder() / "kdforge-downloads" / digest([(f, stamp_of(Path(f).stat())) for f in files])
                ),
            )
            for split, files in _shards(path, splits).items()
        }
    except UserError:
        raise
    except Exception as error:  # from the hub, Arrow or tar, with no common base
        cause = error.__cause__ or error
        message = f"can't load {name or path} ({type(cause).__name__}: {cause})"
        raise UserError(message, "name" if name else "path") from error
    finally:
        if hushes:
            library.enable_progress_bars()


def _shards(path: Path, splits: dict[str, str]) -> dict[str, list[str]]:
    if path.is_file() and path.suffix.lower() not in BUILDERS:
        raise UserError(f"{path} is neither a .parquet file nor a .tar shard.", "path")
    if path.is_file():
        return {split_in_name(path.stem, splits) or "train": [str(path)]}
    shards = defaultdict(list)
    for folders, file in files_under(path):
        if Path(file).suffix.lower() in BUILDERS:
            words = re.findall("[a-z]+", " ".join((*folders, Path(file).stem)).lower())
            shards[next((splits.get(w, w) for w in words if w in splits or w in UNLABELLED), "train")].append(file)
    if not shards:
        raise UserError(f"{path} holds no .parquet files or .tar shards.", "path")
    return shards
