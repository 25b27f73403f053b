"""Tables for a user's spreadsheet."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kdforge.runtime.files import replacing


def write_csv(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        for number, row in enumerate(rows):
            writer.writerows([list(row)] * (not number) + [list(map(_inert, row.values()))])


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
