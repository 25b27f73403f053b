"""Which samples a stored model has trained on."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from kdforge.api.data import DataContext, Dataset
from kdforge.api.hashes import SampleHashes
from kdforge.artifacts.origin import ORIGIN_FILE, TRAINED_FILE, decoded, encoded, read_origin
from kdforge.data.unseen import add_finding
from kdforge.recipe.load import load_scoring_recipe
from kdforge.recipe.schema import Table
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import cache_folder, digest, replacing
from kdforge.runtime.records import read_json
from kdforge.user_code.trust import UntrustedCode, named_by_a_folder


def students_named_in(tables: Table) -> list[Path]:
    """The saved students that a recipe's models start from, whether it names a run, a student, or a file in one."""
    found = []
    for text in _texts([tables.get(key) for key in ("teacher", "student", "trained_before")]):
        for place in map(Path, (text, text.partition(":")[2] or text)):  # a library may want a prefix on a folder
            folders = (place.parent,) if os.path.isfile(place) else (place / "student", place)  # noqa: PTH113
            found += [folder.absolute() for folder in folders if text and os.path.isfile(folder / ORIGIN_FILE)]  # noqa: PTH113
    return list(dict.fromkeys(found))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in (value[key] for key in value if key not in ("use", "file")) if isinstance(value, dict) else value:
            yield from _texts(item)


def trained_by(student: Path, moved_data: Path | None = None) -> SampleHashes | None:
    """None if that can't be told. Format 1 kept no record, so its data is split again, if it is unchanged."""
    if (student / TRAINED_FILE).exists():
        return read_origin(student).trained
    record = read_json(student.parent / "run.json") or {}
    if record.get("format") != 1 or "recipe" not in record:
        return None
    trained = _split_again(record, None) or (_split_again(record, moved_data) if moved_data else None)
    for earlier in set(students_named_in(record["recipe"])) - {student.absolute()} if trained else ():
        inherited = trained_by(earlier, moved_data)
        trained = trained and inherited and trained | inherited
    return trained


def _split_again(record: dict[str, Any], path: Path | None) -> SampleHashes | None:
    try:
        with named_by_a_folder(trust_code=False):
            recipe = load_scoring_recipe(record["recipe"], "", path)
        data = recipe.data.build(DataContext(Console(quiet=True), format=1))
    except UntrustedCode:
        raise
    except UserError:
        return None
    return data.train.hashes if data.contents().items() <= record["contents"].items() else None


def remember(trained: SampleHashes | None) -> str:
    """For an exported file, which may be handed to anyone and so holds only the key that this returns."""
    if trained is None:
        return ""
    content = encoded(trained)
    with suppress(OSError), replacing(_remembered_at(digest(content))) as draft:
        draft.write_bytes(content)
    return digest(content)


def recall(key: str) -> SampleHashes | None:
    with suppress(OSError, SafetensorError):
        content = _remembered_at(key).read_bytes() if key.isalnum() else b""
        return decoded(content) if digest(content) == key else None
    return None


def _remembered_at(key: str) -> Path:
    return cache_folder() / "kdforge-trained" / key


def check_untold(students: list[Path], data: Dataset, console: Console) -> None:
    """For earlier runs whose training samples can't be told: a holdout of their classes is likely to be among them."""
    for student in students:
        if set((read_json(student / ORIGIN_FILE) or {}).get("classes", ())) & set(data.classes):
            if data.val_name == "holdout":
                raise UserError(
                    f"can't tell which samples {student} trained on, since it has no record of them and its data has "
                    "changed. Restore that data, or give this data a validation split that it never saw.",
                    "data",
                )
            add_finding(data, "An earlier run has no record of its samples, so it may have seen these.", console)
