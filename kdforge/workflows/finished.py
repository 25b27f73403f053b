"""A finished run, or a file exported from one, opened for the commands that work on it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from kdforge.api.data import DataContext, Dataset
from kdforge.api.hashes import SampleHashes
from kdforge.api.models import Origin, Student
from kdforge.api.task import Task
from kdforge.artifacts.export.exported import Exported, open_exported
from kdforge.artifacts.record import first_format
from kdforge.artifacts.student import load_student
from kdforge.artifacts.trained import recall, trained_by
from kdforge.data.loader import Loaders
from kdforge.data.unseen import add_finding, leave_out, seen_rows, validation_contents
from kdforge.engine.dry_run import dry_run
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.recipe.load import load_scoring_recipe
from kdforge.recipe.options import options_of
from kdforge.recipe.recognise import recognise
from kdforge.registry.registry import Registry
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError, in_file
from kdforge.runtime.files import PathLike, cache_folder, expanded
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.records import read_json
from kdforge.teacher.outputs import FrozenTeacher
from kdforge.workflows.failures import explained


def open_student(path: Path, console: Console, trust_code: bool = False) -> tuple[Student, Task, list[str]]:
    if not path.is_file():
        return load_student(path, console, trust_code)
    exported = open_exported(path)
    return exported, exported.task, exported.about["classes"]


@dataclass(frozen=True)
class Scoring:
    """A finished student with data and no teacher. `trained` are its training samples, if they are known."""

    parts: Parts
    plan: Plan
    trained: SampleHashes | None
    may_score: bool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.parts.loaders.close()


def prepare_scoring(
    path: Path,
    student: Student,
    classes: list[str],
    data: PathLike | None,
    console: Console,
    *,
    split: str = "",
    must_score: bool = True,
    with_training: bool = False,
) -> Scoring:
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
        context = replace(context, only_examples=not must_score)
    with in_file(recipe.source), explained():
        dataset = recipe.data.build(context)
        if dataset.classes not in (classes, []):
            raise UserError("has other classes than the run, or has them in another order.", "data")
        if split not in ("", "val", dataset.val_name):
            raise UserError(f'"{recipe.data.use}" can be scored only on its validation set.', "--split")
        dataset.classes, dataset.facts = classes, {**dataset.facts, **about.get("facts", {})}
        can_tell = trained is not None or (data is None and is_own_validation(dataset, record))
        seen = seen_rows(dataset.val, trained, student.input_form)
        for sentence in dataset.val.findings(student.input_form):
            add_finding(dataset, sentence, console)
        if may_score := must_score or (can_tell and not seen.all()):
            _keep_to_unseen(dataset, seen if can_tell else None, split, console)
        else:
            console.note("No score is given, since the student may have trained on these samples.")
        task, no_teacher = recipe.task.build(dataset.facts), FrozenTeacher(hardware, cache_folder())
        parts = Parts(task, dataset, student.to(hardware.device), no_teacher, hardware, Loaders(hardware), console)
        plan = dry_run(recipe, parts, dataset.train if with_training else dataset.val)
    return Scoring(parts, plan, trained, may_score)


def _keep_to_unseen(data: Dataset, seen: np.ndarray | None, split: str, console: Console) -> None:
    """`seen` is None where that can't be told."""
    if seen is None and not split:
        raise UserError(
            "can't tell which of these samples the student trained on: it has no record of them here, and the data is "
            "not as it was. Restore the run's data, or use `kdforge eval --split`, whose figure may count them."
        )
    if seen is None:
        add_finding(data, "The student may have trained on any of these samples.", console)
    elif split not in ("train", "all"):
        leave_out(data, seen, "the student", console)
    elif seen.any():
        add_finding(data, f"The student trained on {seen.sum():,} of these samples, which flatters it.", console)


def is_own_validation(data: Dataset, record: dict[str, Any]) -> bool:
    """Whether the run's own data has the very samples that the run reported on."""
    now = validation_contents(data)
    return bool(now) and now.items() <= record.get("contents", {}).items()


def _data_table(about: dict[str, Any], path: Path) -> dict[str, Any]:
    """For an exported file on its own: a data set of its task, with those of its facts that are options."""
    registry = Registry()
    use = recognise(registry, expanded(path), [about["task"]], about["facts"])
    options = options_of(registry.find("dataset", use).load())
    return {"use": use} | {name: fact for name, fact in about["facts"].items() if name in options}
