"""Exports a run's student, says what came of it, and adds that to the run's folder and report."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from kdforge.artifacts.export.exporting import export_student
from kdforge.artifacts.record import read_json, write_json
from kdforge.artifacts.report.page import replace_panel
from kdforge.artifacts.report.run_report import cost_panel
from kdforge.engine.scores import shown
from kdforge.recipe.schema import Export
from kdforge.runtime.errors import UserError

if TYPE_CHECKING:
    from kdforge.engine.plan import Job


def export_run(job: Job, settings: Export, folder: Path, out: Path | None, summary: bool = True) -> Path:
    """A file under `exports/` is the run's own and is made again. Any other is never overwritten."""
    int8 = settings.format == "onnx" and (settings.int8 or job.student.quantised)
    own = folder / "exports" / f"student{'.int8' * int8}{'.embedding' * settings.embedding}.{settings.format}"
    if out and out.exists():
        raise UserError(f"{out} already exists. Name a new file.")
    if out and out.suffix != f".{settings.format}":
        raise UserError(f"{out} should end in .{settings.format}, to match --format.")
    target = out or own
    rows = export_student(job, settings, target)
    try:
        _record(job, folder, target, rows[-1])
    except OSError as error:
        job.console.warn(f"the run's report doesn't list this file: {error.strerror}.")
    if summary:
        cells = (
            [row["kind"], f"{row['bytes'] / 1e6:.2f} MB", f"{row['latency_ms']:.3f} ms", shown(job.task, row["score"])]
            for row in rows
        )
        job.console.table(["", "Size", "Latency", job.task.score], cells)
        job.console.say(f"Checked against the student on {rows[-1]['samples']:,} validation samples. Wrote {target}")
    return target


def _record(job: Job, folder: Path, file: Path, row: dict[str, Any]) -> None:
    with FileLock(folder / ".exports.lock"):
        files = (read_json(folder / "exports.json") or {"files": {}})["files"] | {file.name: row}
        write_json(folder / "exports.json", {"files": files})
        result = read_json(folder / "result.json")
        if result and "costs" in result:
            replace_panel(folder, cost_panel(job.task, result, files))
