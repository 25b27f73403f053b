"""A saved student, built again."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from kdforge.api.data import Dataset, Facts
from kdforge.api.hashes import SampleHashes
from kdforge.api.models import ModelContext, Origin, Student
from kdforge.api.task import Task
from kdforge.api.transform import TransformContext
from kdforge.artifacts.origin import ORIGIN_FILE, read_origin
from kdforge.recipe.resolve import Resolver
from kdforge.recipe.schema import Recipe
from kdforge.recipe.source import Source
from kdforge.registry.registry import Registry
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError, in_file
from kdforge.runtime.records import read_json
from kdforge.user_code.importer import saved_copies, watching_imports
from kdforge.user_code.sources import Code
from kdforge.user_code.trust import named_by_a_folder


def origin_of(
    student: Student, recipe: Recipe, data: Dataset, choices: list[Any], code: list[Code], trained: SampleHashes | None
) -> Origin:
    """A student that came from an earlier run keeps that run's origin, so it doesn't need that run's folder.

    `code` is what building the student ran. Of the recipe's plugin files, only those that the student needs are kept.
    """
    transforms = [part.to_table() for stage in recipe.stages for part in stage.transforms.values()]
    fresh: dict[str, Any] = {"student": recipe.student.to_table(), "transforms": []}
    earlier = student.origin.table if student.origin else fresh
    table = {
        "task": recipe.task.use,
        "classes": data.classes,
        "facts": dict(data.facts),
        "student": earlier["student"],
        "transforms": earlier["transforms"] + transforms,
        "choices": _choices(earlier) + choices,
    }
    needed = {(kind, part["use"]) for kind, part in _parts(table)}
    entries = (entry for entry in Registry(recipe.plugins).entries if (entry.kind, entry.name) in needed)
    plugins = {entry.package for entry in entries} & set(map(str, recipe.plugins))
    table["plugins"] = earlier.get("plugins", []) + sorted(plugins)
    code = [*(each for each in recipe.plugin_code if str(each.path) in plugins), *code]
    return Origin(table, list({each.path: each for each in code}.values()), trained)


def facts_of(student: Student) -> Facts:
    """Those that it was saved with."""
    return student.origin.table.get("facts", {}) if student.origin else {}


def _choices(table: dict[str, Any]) -> list[Any]:
    """What each transform chose, which is nothing where none is recorded."""
    return table.get("choices") or [None] * len(table["transforms"])


def _parts(table: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    transforms = (("transform", each) for each in table["transforms"])
    return [("task", {"use": table["task"]}), ("student", table["student"]), *transforms]


def student_folder(path: Path) -> Path:
    """`path` is a run's folder, or its `student/` on its own."""
    for folder in (path / "student", path):
        if (folder / ORIGIN_FILE).is_file():
            return folder
    if (path / "comparison.json").is_file():
        raise UserError(f"{path} holds a comparison. Give one of its runs, such as {path / 'RECIPE' / 'seed-0'}.")
    if (path / "search.json").is_file():
        raise UserError(f"{path} holds a search. Give its winner, {path / 'best'}.")
    if read_json(path / "run.json"):
        raise UserError(f"the run in {path} has not finished. Continue it with `kdforge resume`.")
    raise UserError(f"{path} holds no run. Give the folder that `kdforge run` named at its end.")


def load_student(path: Path, console: Console, trust_code: bool = False) -> tuple[Student, Task, list[str]]:
    folder = student_folder(path)
    read_json(path / "result.json")  # refuses a newer format
    origin = read_origin(folder)
    try:
        with named_by_a_folder(trust_code), saved_copies(origin.code), watching_imports() as code:
            student, task = _built(origin.table, folder, console)
        student.load(folder)
    except (OSError, KeyError, RuntimeError, ValueError, SafetensorError) as error:
        raise UserError(f"can't load the student in {folder}: {type(error).__name__}: {error}") from error
    origin.code = list({each.path: each for each in code}.values())
    student.origin = origin
    return student.eval(), task, origin.table["classes"]


def _built(table: dict[str, Any], folder: Path, console: Console) -> tuple[Student, Task]:
    facts, wanted = table.get("facts", {}), _parts(table)
    resolver = Resolver(Source(str(folder / ORIGIN_FILE), {}, folder.absolute()), paths_must_exist=False)
    resolver.registry = Registry()
    if not all(part["use"] in resolver.registry.names(kind) for kind, part in wanted):
        resolver.registry = Registry(map(Path, table["plugins"]))  # run only if the student itself needs them
    with in_file(resolver.source.name):
        task, part, *transforms = (resolver.part(kind, kind, each) for kind, each in wanted)
        resolver.problems.raise_any()
        student: Student = part.build(ModelContext(table["classes"], console, saved=folder, facts=facts))
        for transform, chosen in zip(transforms, _choices(table), strict=True):
            transform.build(student, TransformContext(console, chosen))
    if table["format"] == 1:  # which kept how its data was read in the run's recipe alone
        facts = (read_json(folder.parent / "run.json") or {}).get("recipe", {}).get("data", {}) | facts
    return student, task.build(facts)
