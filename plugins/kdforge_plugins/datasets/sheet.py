"""A CSV or TSV file as rows of text."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

import pandas

from kdforge import UserError

_MOST_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Sheet:
    """Each row comes with its number, as a spreadsheet shows it. Cells are stripped, and blank rows are left out."""

    path: Path
    header: list[str]
    rows: list[tuple[int, list[str]]]


def plain_name(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).casefold()


def read_sheet(path: Path, separator: str | None, encoding: str, rows: int | None = None) -> Sheet:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is larger than the limit of {_MOST_BYTES:,} bytes.", "path")
    try:
        whole = path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"{path} is not {encoding} text ({error}). Save it as CSV UTF-8, or name its encoding here.", "encoding"
        ) from None
    text = re.sub(r"\A(?:[,;\t ]*\n)+", "", whole)  # pandas takes the separator and the width from the first line
    first_line = text.partition("\n")[0]
    try:
        frame = pandas.read_csv(
            io.StringIO(text),
            sep=separator or ("," if re.fullmatch(r'"?[\w ]*"?', first_line) else None),  # one column has no separator
            engine="python",
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            nrows=rows,
        )
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"can't read {path} as a table ({error}). Its first line, {first_line[:80]!r}, must be the header, "
            "and a cell that holds the separator needs quotes.",
            "path",
        ) from None
    cells = [[cell.strip() for cell in row] for row in frame.fillna("").to_numpy().tolist()]
    first = 2 + whole.count("\n") - text.count("\n")
    return Sheet(path, cells[0], [(n, row) for n, row in enumerate(cells[1:], first) if any(row) and row != cells[0]])
