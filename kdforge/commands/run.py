"""`kdforge run` and `kdforge resume`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kdforge.errors import UserError
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.run_folder.record import awaits_export, read_json

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Result:
    """A finished run or comparison: its folder, and what its `result.json` holds."""

    folder: Path
    record: dict[str, Any]

    @property
    def metrics(self) -> dict[str, float]:
        return self.record["metrics"]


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


def check_processes(processes: int) -> None:
    if processes < 1:
        raise UserError(f"--processes should be 1 or more, not {processes}.")


def start(processes: int, **arguments: Any) -> Result:
    """`execute`, here or in several processes."""
    if processes > 1:
        from kdforge.commands.launch import launch

        return Result(*launch(arguments, processes))
    from kdforge.commands.execute import execute

    return Result(*execute(**arguments))


def resume(
    folder: PathLike, *, data: PathLike | None = None, set: Overrides = (), processes: int = 1, quiet: bool = False
) -> Result:
    """Continue a run or a comparison, as `kdforge resume` does. `data` says where the data has moved."""
    path = Path(folder)
    if comparison := read_json(path / "comparison.json"):
        from kdforge.commands.compare import resume_comparison

        return resume_comparison(path, comparison, data, set, processes, quiet)
    if (finished := read_json(path / "result.json")) and not awaits_export(path):
        from kdforge.commands.summary import say_finished

        say_finished(path, quiet or os.environ.get("RANK", "0") != "0")
        return Result(path, finished)
    record = read_json(path / "run.json")
    if record is None or "recipe" not in record:
        raise UserError(f"{path} holds no run to continue. Start one with `kdforge run`.")
    # A run killed in its first moments has its recipe in the record alone.
    recipe = path / "recipe.toml" if (path / "recipe.toml").exists() else record["recipe"]
    return run(recipe, data=data, set=set, out=path, processes=processes, resume=True, quiet=quiet)
