"""A CSV, TSV, JSON Lines or plain file as rows of text."""

import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

import pandas

from kdforge import UserError

_MOST_BYTES = 2_000_000_000

csv.field_size_limit(_MOST_BYTES)  # a cell may be a whole document


@dataclass(frozen=True)
class Sheet:
    """Each row comes with its number, as a spreadsheet shows it. Cells are stripped, and blank rows are left out."""

    path: Path
    header: list[str]
    rows: list[tuple[int, list[str]]]


def plain_name(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).casefold()


def _text_of(path: Path, encoding: str) -> str:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is larger than the limit of {_MOST_BYTES:,} bytes.", "path")
    try:
        return path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"{path} is not {encoding} text ({error}). Save it as (CSV) UTF-8, or name its encoding here.", "encoding"
        ) from None


def read_lines(path: Path, encoding: str, column: str) -> Sheet:
    """A plain file, as a table of one column."""
    lines = enumerate(_text_of(path, encoding).split("\n"), 1)
    return Sheet(path, [column], [(number, [line.strip()]) for number, line in lines if line.strip()])


def read_json_lines(path: Path, encoding: str, rows: int | None = None) -> Sheet:
    records = []
    for number, (line,) in read_lines(path, encoding, "").rows[:rows]:
        try:
            records.append((number, {**json.loads(line)}))
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"line {number} of {path} is not one JSON object ({error}).", "path") from None
    header = list(dict.fromkeys(key for _, record in records for key in record))
    return Sheet(path, header, [(number, [as_cell(record.get(key)) for key in header]) for number, record in records])


def as_cell(value: object) -> str:
    """Nothing and NaN are both empty."""
    return "" if value is None or value != value else str(value).strip()


def read_sheet(path: Path, separator: str | None, encoding: str, rows: int | None = None) -> Sheet:
    whole = _text_of(path, encoding)
    text = re.sub(r"\A(?:[,;\t ]*\n)+", "", whole)  # pandas takes the separator and the width from the first line
    first_line = text.partition("\n")[0]
    # Many TSV files quote nothing, and a stray quote would swallow the rows after it.
    bare = separator == "\t" and len({line.count("\t") for line in text.split("\n") if line.strip()}) == 1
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
            quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
            nrows=rows,
        )
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"can't read {path} as a table ({error}). Its first line, {first_line[:80]!r}, must be the header, "
            "and a cell that holds the separator needs quotes.",
            "path",
        ) from None
    cells = [[cell.strip() for cell in row] for row in frame.fillna("").to_numpy().tolist()]
    if bare:
        cells = [list(map(_unquoted, row)) for row in cells]
    first = 2 + whole.count("\n") - text.count("\n")
    return Sheet(path, cells[0], [(n, row) for n, row in enumerate(cells[1:], first) if any(row) and row != cells[0]])


def _unquoted(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"').strip() if is_quoted else cell
