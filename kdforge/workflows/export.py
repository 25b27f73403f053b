"""Exports a run's student, says what came of it, and adds that to the run's folder and report."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from kdforge.api.hashes import SampleHashes
from kdforge.api.models import Student
from kdforge.artifacts.export.exporting import Exporter, is_int8
from kdforge.artifacts.report.page import replace_panel
from kdforge.artifacts.report.run_report import cost_panel
from kdforge.artifacts.student import load_student
from kdforge.engine.parts import Parts
from kdforge.engine.scores import shown
from kdforge.recipe.options import validate
from kdforge.recipe.schema import Export, Recipe
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError, in_file, under
from kdforge.runtime.files import PathLike
from kdforge.runtime.records import read_json, write_json
from kdforge.user_code.trust import named_by_a_folder
from kdforge.workflows.failures import explained
from kdforge.workflows.finished import prepare_scoring


def export(
    folder: PathLike,
    *,
    format: str = Export.format,
    int8: bool = False,
    embedding: bool = False,
    raw: bool = False,
    max_drop: float = Export.max_drop,
    threads: int | None = None,
    data: PathLike | None = None,
    out: PathLike | None = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> Path:
    """Write a finished run's student as one checked file, as `kdforge export` does. Returns its path."""
    keys = {
        "format": format,
        "int8": int8,
        "embedding": embedding,
        "raw": raw,
        "max_drop": max_drop,
        "threads": threads,
    }
    settings, console, path = Export(**validate(Export, keys)), Console(quiet), Path(folder)
    with named_by_a_folder(trust_code), explained():
        student, _, classes = load_student(path, console)
        rounds = int8 or student.quantised
        with prepare_scoring(path, student, classes, data, console, must_score=False, with_training=rounds) as scoring:
            parts, plan = scoring.parts, scoring.plan
            plugins = list(map(Path, (read_json(path / "run.json") or {})["recipe"].get("plugins", ())))
            exporter = Exporter(plan.recipe.task.use, parts.task, parts.data, plan.split, console, plugins)
            target = _target(path, out, exporter, student, settings)
            rows = _export(exporter, student, settings, path, target, scoring.trained, scoring.may_score)
    _show(exporter, rows, target)
    return target


def export_as_planned(recipe: Recipe, parts: Parts, folder: Path, summary: bool) -> None:
    """At the end of a run whose recipe has `[export]`."""
    student, settings = load_student(folder, parts.console)[0], recipe.export or Export()
    exporter = Exporter(recipe.task.use, parts.task, parts.data, parts.data.train, parts.console, recipe.plugins)
    with in_file(recipe.source), under("export"):
        target = _target(folder, None, exporter, student, settings)
        rows = _export(
            exporter, student, settings, folder, target, student.origin.trained if student.origin else None, True
        )
    if summary:
        _show(exporter, rows, target)


def _target(folder: Path, out: PathLike | None, exporter: Exporter, student: Student, settings: Export) -> Path:
    """A file under `exports/` is the run's own and is made again. Any other is never overwritten."""
    format = exporter.check(student, settings)
    if out is None:
        marks = ".int8" * is_int8(student, settings, format) + ".embedding" * settings.embedding + ".raw" * settings.raw
        return folder / "exports" / f"student{marks}{format.suffix}"
    if Path(out).exists():
        raise UserError(f"{out} already exists. Name a new file.")
    if Path(out).suffix != format.suffix:
        raise UserError(f"{out} should end in {format.suffix}, to match --format.")
    return Path(out)


def _export(
    exporter: Exporter,
    student: Student,
    settings: Export,
    folder: Path,
    target: Path,
    trained: SampleHashes | None,
    may_score: bool,
) -> list[dict[str, Any]]:
    rows = [row if may_score else row | {"score": None} for row in exporter.export(student, settings, target, trained)]
    try:
        with FileLock(folder / ".exports.lock"):
            files = (read_json(folder / "exports.json") or {"files": {}})["files"] | {target.name: rows[-1]}
            write_json(folder / "exports.json", {"files": files})
            if (result := read_json(folder / "result.json")) and "costs" in result:
                replace_panel(folder, cost_panel(exporter.task, result, files))
    except OSError as error:
        exporter.console.warn(f"the run's report doesn't list this file: {error.strerror}.")
    return rows


def _show(exporter: Exporter, rows: list[dict[str, Any]], target: Path) -> None:
    console, task = exporter.console, exporter.task
    cells = (
        [row["kind"], f"{row['bytes'] / 1e6:.2f} MB", f"{row['latency_ms']:.3f} ms", shown(task, row["score"])]
        for row in rows
    )
    console.table(["", "Size", "Latency", task.score], cells)
    samples = f"{rows[-1]['samples']:,} {'made-up' if exporter.data.val_name == 'noise' else 'validation'} samples"
    console.say(f"Checked against the student on {samples}: its outputs differ by {rows[-1]['error']:.3%}.")
    console.say(f"Wrote {target}")
