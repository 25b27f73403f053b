"""Reads labels that are no single class: several labels a sample, or numbers."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from kdforge import UserError, suggest
from kdforge_plugins.tables.columns import Reader
from kdforge_plugins.tables.contents import NO, YES, flag_columns, joined_by, number_columns
from kdforge_plugins.tables.rows import UNLABELLED, some
from kdforge_plugins.tables.table_file import TableFile, plain_name

type Values = dict[str, float]
"""One sample's numbers by name. Each of its labels has a 1."""

_BRACKETED = re.compile(r"[\[({](.*)[\])}]", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-")
_NEEDS_NO_LABELS = ("test", *UNLABELLED)
_LARGEST = 1e18  # whose square float32 still holds


@dataclass(eq=False, kw_only=True)
class ValueOptions:
    labels: Annotated[
        Literal["class", "several", "numbers"], "what a sample has: one class, several labels, or numbers to predict"
    ] = "class"
    label_columns: Annotated[tuple[str, ...], "columns that each hold one label's 0 and 1, or one number"] = ()
    label_separator: Annotated[str | None, Field(min_length=1), "between a cell's labels; unset: found"] = None
    empty_labels: Annotated[
        Literal["unlabelled", "none"] | None, "whether an empty cell is unlabelled, or has none of several labels"
    ] = None


@dataclass
class ValueReader:
    """The first table settles the columns and the separator. `names` are in the order that columns give them."""

    options: ValueOptions
    names: list[str] = field(default_factory=list)
    _headers: Sequence[str] = ()
    _separator: str | None = None

    def with_one_column(self, table_file: TableFile, reader: Reader, split: str) -> TableFile:
        """The table with each row's `Values`, as JSON, in one column that `reader` takes for the labels."""
        if not (columns := self._columns(table_file, reader, split)):
            return table_file
        self._headers = headers = [table_file.header[at] for at in columns]
        splits = reader.column(table_file, "split", False)
        values = self.read(
            headers,
            [[cells[at] for at in columns] for _, cells in table_file.rows],
            [f"{table_file.path.name}, row {number}" for number, _ in table_file.rows],
            {
                row
                for row, (_, cells) in enumerate(table_file.rows)
                if (split if splits is None else cells[splits].lower() or split) in _NEEDS_NO_LABELS
            },
        )
        kept = [at for at in range(len(table_file.header)) if at not in columns]
        rows = [
            (number, [*(cells[at] for at in kept), own or ""])
            for (number, cells), own in zip(table_file.rows, values, strict=True)
        ]
        reader.found["label"] = name = some(headers, 4)
        return TableFile(table_file.path, [*(table_file.header[at] for at in kept), name], rows)

    def _columns(self, table_file: TableFile, reader: Reader, split: str) -> list[int]:
        if split in UNLABELLED or reader.options.label_column == "":
            return []
        if self.options.label_columns and reader.options.label_column:
            raise UserError("stands in for `label_column`. Set only one of them.", "label_columns")
        header, wanted = list(map(plain_name, table_file.header)), self.options.label_columns or self._headers
        if not (lacking := [name for name in wanted if plain_name(name) not in header]) and wanted:
            return [header.index(plain_name(name)) for name in wanted]
        if split == "test" and len(lacking) == len(wanted) > 0:
            return []
        if self.options.label_columns or len(wanted) > 1:
            hint = suggest(lacking[0], table_file.header)
            raise UserError(f'{table_file.path} has no column "{lacking[0]}". {hint}', "label_columns")
        if (named := reader.column(table_file, "label", split != "test")) is not None:
            return [named]
        others = reader.unused(table_file)
        if self.options.labels == "several" and (flags := flag_columns(table_file, others)):
            return flags
        found = number_columns(table_file, others) if self.options.labels == "numbers" else others
        if len(found) > 1:
            names = some(f'"{table_file.header[at]}"' for at in found)
            raise UserError(f"could be any of {names} in {table_file.path}. List them here.", "label_columns")
        return found

    def read(
        self, headers: Sequence[str], rows: list[list[str]], places: Sequence[str], unlabelled: Collection[int] = ()
    ) -> list[str | None]:
        """Each row's `Values` as JSON, or None. An empty row among the `unlabelled` is known to be that."""
        rows, headers = _spread(rows, list(headers), self.options.labels)
        values: list[Values | None]
        if self.options.labels == "numbers":
            self.names, values = self.names or headers, _numbers(rows, self.names or headers, places)
        else:
            cells = {cell for row in rows for cell in row} - {""}
            are_flags = all(cell.lower() in (*YES, *NO) for cell in cells)
            if len(headers) > 1 and are_flags:
                self.names = self.names or headers
                values = [_ones(n for n, cell in zip(headers, row, strict=True) if cell.lower() in YES) for row in rows]
            elif self.options.label_columns and are_flags and len(headers) == 1:
                self.names, values = headers, [_ones(headers * (row[0].lower() in YES)) for row in rows]
            else:
                self._separator = self.options.label_separator or self._separator or _separator_in(cells)
                values = [_ones(name for cell in row for name in _items(cell, self._separator)) for row in rows]
            can_say_none = any(cell.lower() in NO if are_flags else _BRACKETED.fullmatch(cell) for cell in cells)
            empty = [number for number, row in enumerate(rows) if not any(row)]
            unsure = [places[number] for number in empty if number not in unlabelled]
            if unsure and cells and not (can_say_none or self.options.empty_labels):
                raise UserError(
                    f'can\'t tell whether the empty labels ({some(unsure, 3)}) are "unlabelled" samples, or have '
                    '"none" of the labels. Write one of those words here.',
                    "empty_labels",
                )
            for number in empty:
                values[number] = {} if self.options.empty_labels == "none" and number not in unlabelled else None
        return [None if own is None else json.dumps(own) for own in values]


def _ones(names: Iterable[str]) -> Values:
    return {unicodedata.normalize("NFC", name): 1 for name in names}


def _spread(rows: list[list[str]], headers: list[str], kind: str) -> tuple[list[list[str]], list[str]]:
    """A cell that holds a vector, of numbers or of a 0 or 1 for each label, stands for that many columns."""
    if len(headers) > 1 or not all(_BRACKETED.fullmatch(cell) for (cell,) in rows if cell):
        return rows, headers
    vectors = [_items(cell, None) for (cell,) in rows]
    widths = {len(vector) for vector, (cell,) in zip(vectors, rows, strict=True) if cell}
    are_flags = all(item.lower() in (*YES, *NO) for vector in vectors for item in vector)
    are_places = all(len(set(vector)) == len(vector) and all(map(str.isdigit, vector)) for vector in vectors)
    if len(widths) != 1 or (kind == "several" and (not are_flags or are_places)):
        return rows, headers
    width = widths.pop()
    names = [f"{headers[0]} {at}" if kind == "numbers" else str(at) for at in range(width)]
    return [vector or [""] * width for vector in vectors], names if width > 1 or kind == "several" else headers


def _separator_in(cells: Collection[str]) -> str | None:
    """Names hold spaces too, so that one takes more evidence."""
    plain = sorted(cell for cell in cells if not _BRACKETED.fullmatch(cell))
    marked = (mark for mark in "\n|;," if any(mark in cell for cell in plain))
    are_numbers = all(re.fullmatch(r"[\d ]+", cell) for cell in plain)
    return next(marked, " " if are_numbers or joined_by(" ", plain) else None)


def _items(cell: str, separator: str | None) -> list[str]:
    """Of `a|b`, or of a list as JSON, Python or NumPy writes it."""
    if not (listed := _BRACKETED.fullmatch(cell)):
        items = cell.split(separator) if separator else [cell]
    elif _QUOTED.sub("", listed[1]).strip(", \n"):
        items = listed[1].split("," if "," in listed[1] or re.search(r"[^\d\s.e+-]", listed[1]) else None)
    else:
        items = [_unquoted(item) for item in _QUOTED.findall(listed[1])]
    return [item.strip() for item in items if item.strip()]


def _unquoted(item: str) -> str:
    try:
        return json.loads(item) if item[0] == '"' else ast.literal_eval(item)
    except SyntaxError, ValueError:
        return item[1:-1]


def _numbers(rows: list[list[str]], names: list[str], places: Sequence[str]) -> list[Values | None]:
    """A comma is a decimal mark, unless every one of them could part thousands."""
    with_commas = [cell for row in rows for cell in row if "," in cell]
    is_decimal = not all(re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in with_commas)
    values: list[Values | None] = []
    faults = []
    for row, place in zip(rows, places, strict=True):
        own = {}
        for name, cell in zip(names, row, strict=False):
            if cell.casefold() not in _MISSING:
                own[name] = _number(cell.replace(",", ".") if is_decimal else cell)
                faults += [] if abs(own[name]) < _LARGEST else [f'\n  {place}: "{cell:.40}"']
        values.append(own or None)
    if faults:
        listing = some(faults, 20).replace(", \n", "\n")
        raise UserError(f"{len(faults):,} of the labels are no plain numbers. Leave a missing one empty.{listing}")
    return values


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan
