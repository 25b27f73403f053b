"""`kdforge predict`."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kdforge.runtime import devices
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import replacing
from kdforge.workflows.predict import Predictor


def main(folder: str, paths: Sequence[str], as_json: bool, out: str | None, trust_code: bool) -> None:
    console = Console()
    devices.keep_freed_memory()
    devices.fit_threads_to_cores()
    predictor = Predictor(folder, console, trust_code)
    task = predictor.task
    if out is not None and Path(out).exists() and not (task.files_folder and Path(out).is_dir()):
        raise UserError(f"{out} already exists. Name a {'folder' if task.files_folder else 'new file'}.")
    each = predictor.each(task.from_arguments(paths))
    rows = [task.write(row, Path(out or task.files_folder)) if task.files_folder else row for row in each]
    if out is not None:
        if not task.files_folder:
            _write_csv(Path(out), rows)
        console.note(f"Wrote {len(rows):,} predictions to {out}")
    if as_json:
        print(json.dumps(rows, indent=2))
    elif out is None:
        cells = ([f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row.values()] for row in rows)
        console.table(list(rows[0]), cells)


def _write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([list(rows[0]), *(map(_inert, row.values()) for row in rows)])


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
