"""Continues a run, a comparison or a search."""

import os
from pathlib import Path

import tomli_w

from kdforge.artifacts.record import awaits_export
from kdforge.recipe.source import Overrides
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import PathLike
from kdforge.runtime.records import read_json
from kdforge.user_code.trust import named_by_a_folder
from kdforge.workflows.start import Result, check_processes, start


def resume(
    folder: PathLike,
    *,
    data: PathLike | None = None,
    set: Overrides = (),
    processes: int = 1,
    quiet: bool = False,
    trust_code: bool = False,
) -> Result:
    """Continue a run, a comparison or a search, as `kdforge resume` does. `data` says where the data has moved."""
    path = Path(folder)
    if comparison := read_json(path / "comparison.json"):
        from kdforge.workflows.compare import resume_comparison

        with named_by_a_folder(trust_code):
            return resume_comparison(path, comparison, data, set, processes, quiet)
    if search := read_json(path / "search.json"):
        from kdforge.workflows.search import continue_search

        if processes != 1:
            raise UserError("a search runs in one process. Leave out --processes.")
        with named_by_a_folder(trust_code):
            return continue_search(search, path, data, set, quiet)
    if (finished := read_json(path / "result.json")) and not awaits_export(path):
        from kdforge.runtime.console import Console
        from kdforge.workflows.summary import say_finished

        say_finished(path, Console(quiet or os.environ.get("RANK", "0") != "0"))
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
