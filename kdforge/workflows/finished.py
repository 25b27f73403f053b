"""A finished run, or a file exported from one, opened for the commands that work on it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from kdforge.api.data import DataContext
from kdforge.api.models import Student
from kdforge.api.task import Task
from kdforge.artifacts.export.exported import Exported, open_onnx
from kdforge.artifacts.origin import Origin
from kdforge.artifacts.record import first_format, read_json
from kdforge.artifacts.student import load_student
from kdforge.artifacts.trained import recall, trained_by
from kdforge.data.unseen import add_finding, leave_out, seen_rows, validation_contents
from kdforge.engine.plan import Job
from kdforge.recipe.load import load_scoring_recipe
from kdforge.recipe.options import options_of
from kdforge.recipe.recognise import recognise
from kdforge.registry.registry import Registry
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError, in_file
from kdforge.runtime.files import cache_folder, expanded
from kdforge.runtime.hardware import Hardware
from kdforge.workflows.failures import explained
from kdforge.workflows.run import PathLike


def open_student(path: Path, console: Console, trust_code: bool = False) -> tuple[Student, Task, list[str]]:
    if path.suffix == ".pt2" and path.is_file():
        raise UserError(f"{path}: loading a .pt2 file can run code. Give the run's folder, or an .onnx file.")
    return open_onnx(path) if path.is_file() else load_student(path, console, trust_code)


def scoring_job(
    path: Path,
    student: Student,
    classes: list[str],
    data: PathLike | None,
    console: Console,
    *,
    split: str = "",
    must_score: bool = True,
    with_training: bool = False,
) -> Job:
    """The student with the run's data, or with `data`, and no teacher. A file in `exports/` belongs to that run.

    Its `val` lacks what the student trained on, unless `split` asks for that. If that can't be told, it may not score.
    """
    run = path.absolute().parent.parent if path.is_file() else path
    record = read_json(run / "run.json") if not path.is_file() or path.absolute().parent.name == "exports" else None
    about = student.about if isinstance(student, Exported) else cast(Origin, student.origin).table
    if record:
        trained = trained_by(run / "student", None if data is None else expanded(data))
    elif not path.is_file():
        raise UserError(f"{path} holds a student alone. Give the whole run's folder.")
    elif data is None:
        raise UserError(f"{path} doesn't say where its data is. Give --data.")
    else:
        record, trained = {"recipe": {"data": _data_table(about, Path(data))}}, recall(about["trained"])
    recipe, hardware = load_scoring_recipe(record["recipe"], str(path), data), Hardware()
    if (place := recipe.data.options.get("path")) and not Path(place).exists():
        raise UserError(f"the run's data is no longer at {place}. Give --data.")
    context = DataContext(console, scored_facts=about.get("facts", {}), trained=trained, format=first_format(record))
    if not with_training:
        is_other = data is not None and not split
        context = replace(context, scored_classes=classes, scoring_everything=is_other, scored_split=split)
    with in_file(recipe.source), explained():
        dataset = recipe.data.build(context)
        if dataset.classes not in (classes, []):
            raise UserError("has other classes than the run, or has them in another order.", "data")
        if split not in ("", "val", dataset.val_name):
            raise UserError(f'"{recipe.data.use}" can be scored only on its validation set.', "--split")
        dataset.classes, dataset.facts = classes, {**dataset.facts, **about.get("facts", {})}
        samples = dataset.train if with_training else dataset.val
        job = Job(recipe, hardware, console, cache_folder(), dataset, samples, student.to(hardware.device))
        job.inherited = trained
        _keep_to_unseen(
            job, trained is not None or (data is None and is_own_validation(job, record)), split, must_score
        )
        job.dry_run()
    return job


def _keep_to_unseen(job: Job, can_tell: bool, split: str, must_score: bool) -> None:
    data, spec = job.data, job.student.input_form
    seen = seen_rows(data.val, job.inherited, spec)
    for sentence in data.val.findings(spec):
        add_finding(data, sentence, job.console)
    if not must_score and (seen.all() or not can_tell):
        job.may_score = False
        job.console.note("No score is given, since the student may have trained on these samples.")
    elif not can_tell and not split:
        raise UserError(
            "can't tell which of these samples the student trained on: it has no record of them here, and the data is "
            "not as it was. Restore the run's data, or use `kdforge eval --split`, whose figure may count them."
        )
    elif not can_tell:
        add_finding(data, "The student may have trained on any of these samples.", job.console)
    elif split not in ("train", "all"):
        leave_out(data, seen, "the student", job.console)
    elif seen.any():
        add_finding(data, f"The student trained on {seen.sum():,} of these samples, which flatters it.", job.console)


def is_own_validation(job: Job, record: dict[str, Any]) -> bool:
    """Whether the job, on the run's own data, has the very samples that the run reported on."""
    now = validation_contents(job.data)
    return bool(now) and now.items() <= record.get("contents", {}).items()


def _data_table(about: dict[str, Any], path: Path) -> dict[str, Any]:
    """For an exported file on its own: a data set of its task, with those of its facts that are options."""
    registry = Registry()
    use = recognise(registry, expanded(path), about["task"], {})
    options = options_of(registry.find("dataset", use).load())
    return {"use": use} | {name: fact for name, fact in about["facts"].items() if name in options}
