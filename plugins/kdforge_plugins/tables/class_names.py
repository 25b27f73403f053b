"""Classes that a user names and describes, in a recipe or in a file."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kdforge import UserError
from kdforge_plugins.tables.table_file import plain_name, read_any, read_lines

ClassNames = tuple[str, ...] | dict[str, tuple[str, ...] | str] | Path
_MOST_CLASSES = 25_000
_NAME_HEADERS = ("classname", "name", "class", "label", "category")
_DESCRIPTION_HEADERS = ("description", "prompt", "synonym", "caption", "text")


def described(names: ClassNames) -> dict[str, list[str]]:
    """Each class in order, with its descriptions, if it has any."""
    classes: dict[str, list[str]] = {}
    for name, descriptions in _in_file(names) if isinstance(names, Path) else _pairs(names):
        if name := unicodedata.normalize("NFC", name).strip():
            classes.setdefault(name, []).extend(filter(None, map(str.strip, descriptions)))
    if not 2 <= len(classes) <= _MOST_CLASSES:
        fix = "Part them by commas, or write one on each line of a file."
        raise UserError(f"names {len(classes):,} classes, and takes 2 to {_MOST_CLASSES:,}. {fix}", "class_names")
    spellings: dict[str, str] = {}
    for name in classes:
        if spellings.setdefault(plain_name(name), name) != name:
            raise UserError(f'names both "{spellings[plain_name(name)]}" and "{name}". Keep one.', "class_names")
    return classes


def _pairs(names: Any) -> list[tuple[str, Sequence[str]]]:
    listed = [(name, ()) for name in names] if isinstance(names, list | tuple) else [(None, ())]
    pairs: Any = names.items() if isinstance(names, Mapping) else listed
    pairs = [(name, each if isinstance(each, list | tuple) else [each]) for name, each in pairs]
    if not all(isinstance(text, str) for name, each in pairs for text in (name, *each)):
        raise UserError("should be a list of names, or have a list of descriptions for each name.", "class_names")
    return pairs


def _in_file(path: Path) -> list[tuple[str, Sequence[str]]]:
    """JSON, a table whose rows are a name and its descriptions, or lines of `name: description; description`."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".ods"):
        table = read_any(path, {".tsv": "\t"}.get(path.suffix.lower()), "utf-8-sig")
        return _in_table([table.header, *(cells for _, cells in table.rows)])
    lines = [line for _, (line,) in read_lines(path, "utf-8-sig", "").rows if not line.startswith("#")]
    if path.suffix.lower() == ".json":
        try:
            return _pairs(json.loads("\n".join(lines)))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not JSON ({error}).", "class_names") from None
    if len(lines) == 1:
        return _pairs(lines[0].split(","))
    return [(name, re.split("[;|]", rest)) for name, _, rest in (line.partition(":") for line in lines)]


def _in_table(rows: list[list[str]]) -> list[tuple[str, Sequence[str]]]:
    """With no header, each row is a name and its descriptions. A header may stand under a title."""
    for number, row in enumerate(rows):
        header = list(map(plain_name, row))
        names = [header.index(name) for name in _NAME_HEADERS if name in header]
        describing = [at for at, name in enumerate(header) if name.startswith(_DESCRIPTION_HEADERS)]
        if names and (describing or not number):
            return [(cells[names[0]], [cells[at] for at in describing]) for cells in rows[number + 1 :]]
    return [(name, descriptions) for name, *descriptions in rows]
