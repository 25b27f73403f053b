"""Writes a table of the samples that are most worth labelling next."""

import itertools
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import cast

from kdforge.api.teacher import Teacher
from kdforge.artifacts.record import first_format
from kdforge.recipe.load import load_recipe
from kdforge.recipe.schema import Table
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.runtime.console import Console
from kdforge.runtime.csv_file import write_csv
from kdforge.runtime.errors import UserError, in_file
from kdforge.runtime.files import PathLike
from kdforge.runtime.records import FORMAT, read_json
from kdforge.user_code.trust import named_by_a_folder
from kdforge.workflows.build import built, hardware_for
from kdforge.workflows.failures import explained
from kdforge.workflows.fit_teacher import fit_teacher

MOST_SUGGESTIONS = 10_000


def suggest_labels(
    folder: RecipeLike,
    *,
    count: int = 50,
    data: PathLike | None = None,
    set: Overrides = (),
    out: PathLike | None = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> Path:
    """Write a new table of samples to label, as `kdforge suggest` does. It takes a run's folder, or a recipe."""
    if not 0 <= count <= MOST_SUGGESTIONS:
        raise UserError(f"should be from 0 to {MOST_SUGGESTIONS:,}, not {count:,}.", "--count")
    if out is not None and Path(out).exists():
        raise UserError(f"{out} already exists. Name a new file.")
    console, record = Console(quiet), _record_in(folder)
    with named_by_a_folder(trust_code) if record else nullcontext():
        recipe = load_recipe(record.get("recipe", folder), data, set)
        if not recipe.teacher:
            raise UserError("the suggestions come from a teacher, and this has none.")
        hardware, began = hardware_for(recipe), first_format(record) if record else FORMAT
        with (
            hardware.in_use(),
            built(recipe, hardware, console, began=began, pools=False) as (parts, plan, provenance),
            in_file(recipe.source),
            explained(),
        ):
            fitting = fit_teacher(parts, plan, provenance.inherited)
            rows = parts.task.suggestions(cast(Teacher, parts.teacher.plugin), fitting, count)
    if not rows:
        raise UserError("there is nothing to suggest: no training sample lacks a label, and no label is doubted.")
    names = (Path(f"suggestions{f'-{number}' * (number > 1)}.csv") for number in itertools.count(1))
    target = Path(out) if out else next(name for name in names if not name.exists())
    write_csv(target, rows)
    console.say(f"Wrote {target}. Fill in its `label` column, and name it under [data] in `more_labels`.")
    return target


def _record_in(folder: RecipeLike) -> Table:
    if isinstance(folder, Mapping) or not Path(folder).is_dir():
        return {}
    if "recipe" not in (record := read_json(Path(folder, "run.json")) or {}):
        raise UserError(f"{folder} holds no run. Name a run's folder, or a recipe.")
    return record
