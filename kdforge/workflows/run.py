"""`kdforge run` and `kdforge resume`."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from kdforge.artifacts.record import awaits_export, read_json
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.runtime.errors import UserError
from kdforge.user_code.trust import named_by_a_folder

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
        from kdforge.workflows.launch import launch

        return Result(*launch(arguments, processes))
    from kdforge.workflows.execute import execute

    return Result(*execute(**arguments))


def resume(
    folder: PathLike,
    *,
    data: PathLike | None = None,
    set: Overrides = (),
    processes: int = 1,
    quiet: bool = False,
    trust_code: bool = False,
) -> Result:
    """Continue a run or a comparison, as `kdforge resume` does. `data` says where the data has moved."""
    path = Path(folder)
    if comparison := read_json(path / "comparison.json"):
        from kdforge.workflows.compare import resume_comparison

        with named_by_a_folder(trust_code):
            return resume_comparison(path, comparison, data, set, processes, quiet)
    if (finished := read_json(path / "result.json")) and not awaits_export(path):
        from kdforge.workflows.summary import say_finished

        say_finished(path, quiet or os.environ.get("RANK", "0") != "0")
        return Result(path, finished)
    record = read_json(path / "run.json")
    if record is None or "recipe" not in record:
        raise UserError(f"{path} holds no run to continue. Start one with `kdforge run`.")
    # The user may have edited the file. One that is missing or cut short says nothing that the record doesn't.
    written = (path / "recipe.toml").read_bytes() if (path / "recipe.toml").exists() else b""
    recipe = (
        record["recipe"] if tomli_w.dumps(record["recipe"]).encode()[:-1].startswith(written) else path / "recipe.toml"
    )
    check_processes(processes)
    changes = {"data": data, "overrides": set}
    return start(processes, recipe=recipe, **changes, out=path, resume=True, quiet=quiet, trust_code=trust_code)
