"""The table that `kdforge suggest` writes, read back once its labels are filled in."""

import re
from collections.abc import Iterable
from pathlib import Path

from kdforge import UserError
from kdforge_plugins.tables.table_file import plain_name, read_any


def is_suggestions(path: Path) -> bool:
    with path.open("rb") as file:
        return set(re.findall(rb"[a-z]+", file.readline(200).lower())) >= {b"label", b"guess", b"why", b"id"}


def suggestions_in(folder: Path | None) -> list[Path]:
    """One that was saved beside the data is meant for it."""
    return (
        sorted(filter(is_suggestions, filter(Path.is_file, folder.glob("*.csv")))) if folder and folder.is_dir() else []
    )


def labels_by_id(tables: Iterable[Path]) -> dict[str, tuple[str, str]]:
    """Each filled-in label, and where it stands. A later table corrects an earlier one."""
    labels = {}
    for path in tables:
        table = read_any(path, None, "utf-8-sig")
        header = list(map(plain_name, table.header))
        if not {"id", "label"} <= set(header):
            raise UserError(f'{path} should keep the columns "label" and "id" that `suggest` wrote.', "more_labels")
        for number, cells in table.rows:
            if label := cells[header.index("label")]:
                labels[cells[header.index("id")]] = label.removeprefix("'"), f"{path.name}, row {number}"
    return labels
