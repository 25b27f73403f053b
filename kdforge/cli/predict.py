"""`kdforge predict`."""

import json
import tempfile
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import IO, Any

from kdforge.runtime import devices
from kdforge.runtime.console import Console
from kdforge.runtime.csv_file import write_csv
from kdforge.runtime.errors import UserError
from kdforge.workflows.predict import Predictor

_TABLE_ROWS = 1000

Row = dict[str, Any]


def main(folder: str, paths: Sequence[str], as_json: bool, out: str | None, trust_code: bool, **options: Any) -> None:
    console = Console()
    devices.keep_freed_memory()
    devices.fit_threads_to_cores()
    predictor = Predictor(folder, console, trust_code)
    task = predictor.task
    if out is not None and Path(out).exists() and not (task.files_folder and Path(out).is_dir()):
        raise UserError(f"{out} already exists. Name a {'folder' if task.files_folder else 'new file'}.")
    items = task.from_arguments(paths)
    count = sum(1 for _ in task.samples_in(items))
    # The rows wait on disk: there may be millions, and none is shown unless all can be made.
    with tempfile.TemporaryFile("w+") as waiting:
        with console.progress("Predicting", count) as meter:
            for row in predictor.each(items, **options):
                row = task.write(row, Path(out or task.files_folder)) if task.files_folder else row
                waiting.write(json.dumps(row) + "\n")
                meter.total = max(meter.total, meter.done + 1)  # an item may hold several samples
                meter.advance(1)
        if out is not None:
            if not task.files_folder:
                write_csv(Path(out), map(_flat, _rows_in(waiting)))
            console.note(f"Wrote {meter.done:,} predictions to {out}")
        if as_json:
            _print_json(_rows_in(waiting))
        elif out is None:
            for rows in batched(map(_flat, _rows_in(waiting)), _TABLE_ROWS, strict=False):
                console.table(list(rows[0]), (list(map(_shown, row.values())) for row in rows))


def _rows_in(file: IO[str]) -> Iterator[Row]:
    file.seek(0)
    return map(json.loads, file)


def _flat(row: Row, prefix: str = "") -> Row:
    """A column for each entry of a table in it. A list of plain values is one cell, parted by `|`."""
    flat: Row = {}
    for key, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = dict(enumerate(value, 1))
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = "|".join(map(_shown, value)) if isinstance(value, list) else value
    return flat


def _shown(cell: Any) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.4f}" if 0 <= cell <= 1 else f"{cell:.6g}"


def _print_json(rows: Iterable[Row]) -> None:
    print("[", end="")
    for number, row in enumerate(rows):
        print("," * bool(number) + "\n" + textwrap.indent(json.dumps(row, indent=2), "  "), end="")
    print("\n]")
