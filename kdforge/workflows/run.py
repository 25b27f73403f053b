"""Starts a new run."""

from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import PathLike
from kdforge.workflows.start import Result, check_processes, start


def run(
    recipe: RecipeLike,
    *,
    data: PathLike | None = None,
    set: Overrides = (),
    out: PathLike | None = None,
    processes: int = 1,
    resume: bool = False,
    quiet: bool = False,
) -> Result:
    """Train, evaluate and save a student, as `kdforge run` does.

    `recipe` is a path, a shipped recipe's name, or the recipe's tables as a dict. `set` holds "key=value" strings,
    or maps dotted keys to values. A mistake raises `UserError`.
    """
    if resume and out is None:
        raise UserError("--resume needs --out, the folder to continue.")
    check_processes(processes)
    return start(processes, recipe=recipe, data=data, overrides=set, out=out, resume=resume, quiet=quiet)
