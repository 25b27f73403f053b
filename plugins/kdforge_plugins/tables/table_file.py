"""A CSV, TSV, JSON, spreadsheet or plain file as rows of text."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas
import python_calamine

from kdforge import UserError

JSON_ENDINGS, _BOOK_ENDINGS = (".jsonl", ".ndjson", ".json"), (".xlsx", ".xls", ".ods")
ENDINGS = (".csv", ".tsv", *JSON_ENDINGS, *_BOOK_ENDINGS)
_MOST_BYTES = 2_000_000_000


@dataclass(frozen=True)
class TableFile:
    """Each row comes with its number, as a spreadsheet shows it. Cells are stripped, and blank rows are left out."""

    path: Path
    header: list[str]
    rows: list[tuple[int, list[str]]]
    is_headerless: bool = False


def plain_name(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name).casefold()


def _refuse_large(path: Path, size: int) -> None:
    if size > _MOST_BYTES:
        raise UserError(f"{path} is larger than the limit of {_MOST_BYTES:,} bytes.", "path")


def _text_of(path: Path, encoding: str) -> str:
    _refuse_large(path, path.stat().st_size)
    try:
        return path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise undecodable(path, encoding, error) from None


def undecodable(path: Path, encoding: str, error: Exception) -> UserError:
    return UserError(
        f"{path} is not {encoding} text ({error}). Save it as (CSV) UTF-8, or name its encoding here.", "encoding"
    )


def read_lines(path: Path, encoding: str, column: str) -> TableFile:
    """A plain file, as a table of one column."""
    return of_lines(path, enumerate(_text_of(path, encoding).split("\n"), 1), column)


def of_lines(path: Path, lines: Iterable[tuple[int, str]], column: str) -> TableFile:
    return TableFile(path, [column], [(number, [line.strip()]) for number, line in lines if line.strip()])


def read_any(path: Path, separator: str | None, encoding: str, rows: int | None = None) -> TableFile:
    """By its ending. With `rows`, it may stop after so many."""
    if path.suffix.lower() in JSON_ENDINGS:
        return of_records(path, _json_records(path, encoding) or json_lines(read_lines(path, encoding, ""), rows))
    return _read_book(path) if path.suffix.lower() in _BOOK_ENDINGS else read_table(path, separator, encoding, rows)


def _read_book(path: Path) -> TableFile:
    """Its first sheet that holds anything. A cell that is merged down stands for each of its rows."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as book:
                _refuse_large(path, sum(member.file_size for member in book.infolist()))
        with python_calamine.load_workbook(path) as workbook:
            sheets = (workbook.get_sheet_by_name(name, load_merged_cells=True) for name in workbook.sheet_names)
            sheet = next((sheet for sheet in sheets if sheet.height), None)
            values = sheet.to_python(skip_empty_area=False) if sheet else []
        for (top, left), (bottom, _) in (sheet and sheet.merged_cell_ranges) or ():
            for row in values[top + 1 : bottom + 1]:
                row[left] = values[top][left]
    except (OSError, zipfile.BadZipFile, python_calamine.CalamineError) as error:
        raise UserError(f"can't read {path} as a spreadsheet ({error}). Save it again, or as CSV.", "path") from None
    whole = ([int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row] for row in values)
    rows = [(number, cells) for number, row in enumerate(whole, 1) if any(cells := list(map(as_cell, row)))]
    return TableFile(path, rows[0][1] if rows else [], rows[1:])


def _json_records(path: Path, encoding: str) -> list[tuple[int, dict[str, Any]]]:
    """From an array of objects, an object that holds one such array, or an object from names to labels."""
    try:
        whole = json.loads(_text_of(path, encoding))
    except ValueError, RecursionError:
        return []
    if isinstance(whole, dict):
        arrays = [value for value in whole.values() if isinstance(value, list | dict)]
        is_by_name = not arrays and path.suffix.lower() == ".json" and len(whole) > 3
        pairs = [{"name": name, "label": label} for name, label in whole.items()] if is_by_name else None
        whole = arrays[0] if len(arrays) == 1 else pairs
    is_records = isinstance(whole, list) and all(isinstance(record, dict) for record in whole)
    return list(enumerate(whole, 1)) if is_records else []


def json_lines(lines: TableFile, rows: int | None = None) -> list[tuple[int, dict[str, Any]]]:
    records, path = [], lines.path
    for number, (line,) in lines.rows[:rows]:
        try:
            records.append((number, {**json.loads(line)}))
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"line {number} of {path} is not one JSON object ({error}).", "path") from None
    return records


def of_records(path: Path, records: list[tuple[int, dict[str, Any]]]) -> TableFile:
    header = list(dict.fromkeys(key for _, record in records for key in record))
    return TableFile(
        path, header, [(number, [as_cell(record.get(key)) for key in header]) for number, record in records]
    )


def as_cell(value: object) -> str:
    """Nothing and NaN are both empty."""
    return "" if value is None or value != value else str(value).strip()


def read_table(path: Path, separator: str | None, encoding: str, rows: int | None = None) -> TableFile:
    return table_in(_text_of(path, encoding), path, separator, rows)


def table_in(whole: str, path: Path, separator: str | None, rows: int | None = None, skipped: int = 0) -> TableFile:
    """`skipped` rows of the file lie between the header and this text's other rows."""
    text = re.sub(r"\A(?:[,;\t ]*\n)+", "", whole)  # pandas takes the separator and the width from the first line
    first_line, first = text.partition("\n")[0], 2 + skipped + whole.count("\n") - text.count("\n")
    try:
        separator = separator or _separator_of(first_line)
        cells = _tab_separated(text, rows) if separator == "\t" else _cells(text, separator, rows)
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"can't read {path} as a table ({error}). Its first line, {first_line[:80]!r}, must be the header, "
            "and a cell that holds the separator needs quotes.",
            "path",
        ) from None
    if (row := _swallowing_row(cells, separator)) is not None:
        raise UserError(
            f"a quote in row {first + row - 1} of {path} takes the rows after it into one cell. Close or remove it.",
            "path",
        )
    return TableFile(
        path, cells[0], [(n, row) for n, row in enumerate(cells[1:], first) if any(row) and row != cells[0]]
    )


def _separator_of(header: str) -> str:
    if re.fullmatch(r'"?[\w ]*"?', header):  # one column has none
        return ","
    return "\t" if "\t" in header else csv.Sniffer().sniff(header).delimiter


def _cells(text: str, separator: str, rows: int | None, quoting: Any = csv.QUOTE_MINIMAL) -> list[list[str]]:
    before = csv.field_size_limit(_MOST_BYTES)  # a cell may be a whole document
    try:
        frame = pandas.read_csv(
            io.StringIO(text),
            sep=separator,
            engine="python",
            header=None,
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            quoting=quoting,
            nrows=rows,
        )
    finally:
        csv.field_size_limit(before)
    return [[cell.strip() for cell in row] for row in frame.fillna("").to_numpy().tolist()]


def _tab_separated(text: str, rows: int | None) -> list[list[str]]:
    """Many such files quote nothing, so a quote joins lines only where they would not be whole rows on their own."""
    tabs = [line.count("\t") for line in text.split("\n") if line.strip()]
    if len(set(tabs)) > 1:
        with suppress(ValueError, csv.Error):
            cells = _cells(text, "\t", rows)
            if not any("\n" in cell and cell.count("\t") >= tabs[0] for row in cells for cell in row):
                return cells
    return [list(map(_unquoted, row)) for row in _cells(text, "\t", rows, csv.QUOTE_NONE)]


def _swallowing_row(cells: list[list[str]], separator: str) -> int | None:
    """The first with a cell of several lines that each begin or end as the table's rows do, with a known label."""
    starts, ends = ({row[side] for row in cells[1:] if row[side]} for side in (0, -1))
    for number, row in enumerate(cells):
        for cell in (cell for cell in row if "\n" in cell):
            lines = [line.split(separator) for line in cell.split("\n") if line.strip()]
            begin = all(len(line) > 1 and line[0].strip() in starts for line in lines[1:])
            if begin or all(len(line) > 1 and line[-1].strip() in ends for line in lines[:-1]):
                return number
    return None


def _unquoted(cell: str) -> str:
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"').strip() if is_quoted else cell
