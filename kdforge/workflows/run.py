"""Starts a new run."""

from pathlib import Path
from typing import Any

from kdforge.recipe.source import Overrides, RecipeLike, settings_of
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import PathLike, expanded
from kdforge.runtime.records import read_json
from kdforge.workflows.start import Result, check_processes, start


def run(
    recipe: RecipeLike | None = None,
    *,
    data: PathLike | None = None,
    set: Overrides = (),
    out: PathLike | None = None,
    processes: int = 1,
    resume: bool = False,
    quiet: bool = False,
    start_from: PathLike | None = None,
    trust_code: bool = False,
) -> Result:
    """Train, evaluate and save a student, as `kdforge run` does.

    `recipe` is a path, a shipped recipe's name, or the recipe's tables as a dict. `set` holds "key=value" strings,
    or maps dotted keys to values. `start_from` is an earlier run, whose student takes the place of the recipe's, and
    whose recipe is the default. A mistake raises `UserError`.
    """
    if resume and out is None:
        raise UserError("--resume needs --out, the folder to continue.")
    check_processes(processes)
    trust = {}
    if start_from is not None:
        earlier = expanded(start_from).absolute()
        set = {"student": {"use": "run", "path": str(earlier), "trust_code": trust_code}} | settings_of(set)
        if recipe is None:
            recipe, trust = _recipe_of(earlier), {"trust_code": trust_code}
    if recipe is None:
        raise UserError("name a recipe, or an earlier run with --from.")
    return start(processes, recipe=recipe, data=data, overrides=set, out=out, resume=resume, quiet=quiet, **trust)


def _recipe_of(run: Path) -> dict[str, Any]:
    """Without its transforms, which its student has been through."""
    if not (tables := (read_json(run / "run.json") or {}).get("recipe")):
        raise UserError(f"{run} holds no run's recipe. Give a run's folder, or name a recipe too.", "--from")
    for stage in tables.get("stage", ()):
        stage.pop("transform", None)
    return tables
