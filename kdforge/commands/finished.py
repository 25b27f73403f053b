"""A finished run, or a file exported from one, opened for the commands that work on it."""

from pathlib import Path
from typing import Any, cast

from kdforge.commands.execute import explained
from kdforge.commands.run import PathLike
from kdforge.console import Console
from kdforge.deploy.runtime import Exported, open_onnx
from kdforge.errors import UserError, in_file
from kdforge.files import cache_folder
from kdforge.parts.data import DataContext
from kdforge.parts.models import Student
from kdforge.parts.task import Task
from kdforge.recipe.load import load_scoring_recipe
from kdforge.recipe.options import options_of
from kdforge.recipe.resolve import recognise
from kdforge.registry.registry import Registry
from kdforge.run_folder.record import read_json
from kdforge.run_folder.student import load_student
from kdforge.training.hardware import Hardware
from kdforge.training.job import Job


def open_student(path: Path, console: Console) -> tuple[Student, Task, list[str]]:
    if path.suffix == ".pt2" and path.is_file():
        raise UserError(f"{path}: loading a .pt2 file can run code. Give the run's folder, or an .onnx file.")
    return open_onnx(path) if path.is_file() else load_student(path, console)


def scoring_job(
    path: Path,
    student: Student,
    classes: list[str],
    data: PathLike | None,
    console: Console,
    with_training: bool = False,
) -> Job:
    """The student with the run's data, or with `data`, and no teacher. A file in `exports/` belongs to that run."""
    record = read_json((path.absolute().parent.parent if path.is_file() else path) / "run.json")
    if path.is_file() and not (record and path.absolute().parent.name == "exports"):
        if data is None:
            raise UserError(f"{path} doesn't say where its data is. Give --data.")
        record = {"recipe": {"data": _data_table(cast(Exported, student).about, Path(data))}}
    if record is None:
        raise UserError(f"{path} holds a student alone. Give the whole run's folder.")
    recipe, is_other_data = load_scoring_recipe(record["recipe"], str(path), data)
    hardware = Hardware()
    with in_file(recipe.source), explained():
        context = DataContext(console) if with_training else DataContext(console, classes, is_other_data)
        dataset = recipe.data.build(context)
        if dataset.classes not in (classes, []):
            raise UserError("has other classes than the run, or has them in another order.", "data")
        dataset.classes = classes
        split = dataset.train if with_training else dataset.val
        job = Job(recipe, hardware, console, cache_folder(), dataset, split, student.to(hardware.device))
        job.dry_run()
    return job


def _data_table(about: dict[str, Any], path: Path) -> dict[str, Any]:
    """For an exported file on its own: a data set of its task, with those of its facts that are options."""
    registry = Registry()
    use = recognise(registry, path.expanduser(), about["task"])
    options = options_of(registry.find("dataset", use).load())
    return {"use": use} | {name: fact for name, fact in about["facts"].items() if name in options}
