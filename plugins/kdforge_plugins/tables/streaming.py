"""A table in parts, so that one of any length is read in the same memory."""

from collections.abc import Iterable, Iterator
from itertools import batched, count
from pathlib import Path

from kdforge import UserError, require
from kdforge_plugins.tables.table_file import (
    TableFile,
    json_lines,
    of_lines,
    of_records,
    read_any,
    table_in,
    undecodable,
)

_ROWS, _ENCODING = 20_000, "utf-8-sig"


def parts_in(path: Path) -> Iterator[TableFile]:
    """A spreadsheet and a .json file can only be read whole."""
    ending = path.suffix.lower()
    if ending == ".parquet":
        yield from _parquet_parts(path)
    elif ending in (".json", ".xlsx", ".xls", ".ods"):
        yield read_any(path, None, _ENCODING)
    else:
        try:
            with path.open(encoding=_ENCODING) as lines:
                yield from _text_parts(path, lines)
        except UnicodeError as error:
            raise undecodable(path, _ENCODING, error) from None


def _text_parts(path: Path, lines: Iterable[str]) -> Iterator[TableFile]:
    ending = path.suffix.lower()
    if ending in (".txt", ".jsonl", ".ndjson"):
        parts = (of_lines(path, some, "text") for some in batched(enumerate(lines, 1), _ROWS, strict=False))
        return (part if ending == ".txt" else of_records(path, json_lines(part)) for part in parts if part.rows)
    return _separated_parts(path, iter(lines), "\t" if ending == ".tsv" else None)


def _separated_parts(path: Path, lines: Iterator[str], separator: str | None) -> Iterator[TableFile]:
    """Each is cut where no quote is open, and read under the file's header."""
    header, skipped, kept, quotes = "", 0, list[str](), 0
    for line in lines:
        kept.append(line)
        quotes += line.count('"')
        if len(kept) >= _ROWS and not quotes % 2:
            yield (part := table_in(header + "".join(kept), path, separator, skipped=skipped))
            header = header or next((each for each in kept if each.strip(",;\t \n")), "")
            skipped, kept = part.rows[-1][0] - 1 if part.rows else skipped, []
    if kept:
        yield table_in(header + "".join(kept), path, separator, skipped=skipped)


def _parquet_parts(path: Path) -> Iterator[TableFile]:
    arrow, parquet = (require(name, "embedding", key="") for name in ("pyarrow", "pyarrow.parquet"))
    numbers = count(1)
    try:
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            words = [field.name for field in file.schema_arrow if "string" in str(field.type)]
            for batch in file.iter_batches(_ROWS, columns=words):
                yield of_records(path, [(next(numbers), record) for record in batch.to_pylist()])
    except arrow.ArrowException as error:
        raise UserError(f"can't read {path} ({error}).") from None
