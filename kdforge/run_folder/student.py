"""What `student/` holds besides the student's own files: how to build it again."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from kdforge.console import Console
from kdforge.errors import UserError, in_file
from kdforge.parts.data import Dataset
from kdforge.parts.models import ModelContext, Student
from kdforge.parts.task import Task
from kdforge.parts.transform import TransformContext
from kdforge.recipe.resolve import Resolver
from kdforge.recipe.schema import Recipe
from kdforge.recipe.source import Source
from kdforge.registry.registry import Registry
from kdforge.run_folder.record import read_json

ORIGIN_FILE = "kdforge.json"


def origin_of(student: Student, recipe: Recipe, data: Dataset, choices: list[Any]) -> dict[str, Any]:
    """A student that came from an earlier run keeps that run's origin, so it doesn't need that run's folder."""
    earlier = student.origin or {"student": recipe.student.to_table(), "transforms": [], "plugins": []}
    return {
        "task": recipe.task.use,
        "classes": data.classes,
        "facts": dict(data.facts),
        "student": earlier["student"],
        "transforms": earlier["transforms"]
        + [p.to_table() for stage in recipe.stages for p in stage.transforms.values()],
        "choices": _choices(earlier) + choices,
        "plugins": earlier["plugins"] + [str(file) for file in recipe.plugins],
    }


def _choices(origin: dict[str, Any]) -> list[Any]:
    """What each transform chose, which is nothing where none is recorded."""
    return origin.get("choices") or [None] * len(origin["transforms"])


def student_folder(path: Path) -> Path:
    """`path` is a run's folder, or its `student/` on its own."""
    for folder in (path / "student", path):
        if (folder / ORIGIN_FILE).is_file():
            return folder
    if (path / "comparison.json").is_file():
        raise UserError(f"{path} holds a comparison. Give one of its runs, such as {path / 'RECIPE' / 'seed-0'}.")
    if read_json(path / "run.json"):
        raise UserError(f"the run in {path} has not finished. Continue it with `kdforge resume`.")
    raise UserError(f"{path} holds no run. Give the folder that `kdforge run` named at its end.")


def load_student(path: Path, console: Console) -> tuple[Student, Task, list[str]]:
    folder = student_folder(path)
    read_json(path / "result.json")  # refuses a newer format
    origin: Any = read_json(folder / ORIGIN_FILE)
    facts = origin.get("facts", {})
    wanted = [("task", {"use": origin["task"]}), ("student", origin["student"])]
    wanted += [("transform", table) for table in origin["transforms"]]
    resolver = Resolver(Source(str(folder / ORIGIN_FILE), {}, folder.absolute()), paths_must_exist=False)
    resolver.registry = Registry()
    if not all(table["use"] in resolver.registry.names(kind) for kind, table in wanted):
        resolver.registry = Registry(map(Path, origin["plugins"]))  # run only if the student itself needs them
    with in_file(resolver.source.name):
        task, part, *transforms = (resolver.part(kind, kind, table) for kind, table in wanted)
        resolver.problems.raise_any()
        student: Student = part.build(ModelContext(origin["classes"], console, saved=folder, facts=facts))
        for transform, chosen in zip(transforms, _choices(origin), strict=True):
            transform.build(student, TransformContext(console, chosen))
    try:
        student.load(folder)
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        raise UserError(f"can't load the student in {folder}: {error}") from error
    student.origin = origin
    return student.eval(), task.build(facts), origin["classes"]
