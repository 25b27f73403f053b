"""Writes a recipe that fits the data and the machine."""

import re
from collections.abc import Collection
from functools import partial
from itertools import count
from pathlib import Path

import tomli_w

from kdforge.api.data import DataContext, Dataset
from kdforge.api.task import Task
from kdforge.recipe.options import options_of
from kdforge.recipe.resolve import Resolver
from kdforge.recipe.schema import Table
from kdforge.recipe.source import Overrides, read_source, refuse_undecodable
from kdforge.runtime.console import Console
from kdforge.runtime.files import PathLike, expanded
from kdforge.runtime.hardware import Hardware
from kdforge.workflows.fixes import with_fixes


def write_recipe(
    data: PathLike,
    overrides: Overrides,
    console: Console,
    teacher: str | None,
    student: str | None,
    job: str | None = None,
) -> tuple[Path, str]:
    """Into a new file here. Returns that, and the name of the data set that reads the data."""
    path = expanded(data)
    refuse_undecodable(str(path.absolute()))
    pinned = {role: name for role, name in (("teacher", teacher), ("student", student)) if name}
    task, dataset, table = with_fixes(partial(_open, path, pinned, job, console), overrides, console)
    hardware = Hardware("auto").describe()
    text = task.template(dataset, tomli_w.dumps(table), hardware, console, **pinned)

    stem = re.sub(r"[^\w-]+", "_", path.resolve().stem).strip("_-") or "recipe"
    for number in count(1):
        target = Path(f"{stem}.toml" if number == 1 else f"{stem}-{number}.toml")
        try:
            with target.open("x", encoding="utf-8") as file:
                file.write(f"# kdforge run {target}\n{text}")
            break
        except FileExistsError:
            console.note(f"{target} exists, and is left as it is.")
    return target, table["use"]


def _open(
    path: Path, pinned: Collection[str], job: str | None, console: Console, overrides: Overrides
) -> tuple[Task, Dataset, Table]:
    resolver = Resolver(read_source({}, overrides))
    resolver.head()
    for key in resolver.source.overridden:
        if not key.startswith("data."):
            resolver.problems.add(
                key, "`init` takes only keys of [data]. Edit the others in the recipe that it writes."
            )
    part = resolver.data(path, job)
    task = resolver.task(part)
    for role in set(pinned) - options_of(task.factory.template).keys() if task else ():
        resolver.problems.add(f"--{role}", f'the task "{task.use}" doesn\'t take it. Edit the recipe instead.')
    resolver.problems.raise_any()
    dataset = part.build(DataContext(console))
    keys = {key: value for key, value in resolver.source.tables["data"].items() if key != "path"}
    return task.build(dataset.facts), dataset, {"use": part.use, "path": path.as_posix()} | keys
