"""What each process of a run does: read the recipe, claim the folder, build, distil, and export."""

import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from kdforge.artifacts.folder import RunFolder, new_folder
from kdforge.artifacts.record import awaits_export, first_format, refuse_changed_contents, refuse_changed_recipe
from kdforge.recipe.load import as_resolved_today, load_recipe
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.runtime.console import Console
from kdforge.runtime.errors import in_file
from kdforge.runtime.files import PathLike
from kdforge.runtime.records import FORMAT
from kdforge.runtime.signals import signals_raised
from kdforge.user_code.trust import named_by_a_folder, record_as_own
from kdforge.workflows.build import built, hardware_for
from kdforge.workflows.distil import distil
from kdforge.workflows.export import export_as_planned
from kdforge.workflows.failures import explained, resumable
from kdforge.workflows.summary import say_finished, show_result


def execute(
    recipe: RecipeLike,
    out: PathLike | None,
    resume: bool,
    quiet: bool,
    data: PathLike | None = None,
    overrides: Overrides = (),
    summary: bool = True,
    trust_code: bool | None = None,
    new_format: int = FORMAT,
    console: Console | None = None,
) -> tuple[Path, dict[str, Any]]:
    """Without `summary`, the run is a part of something else, which says how it ended and how to continue.

    `trust_code` is set where the recipe comes from a run's folder. A new run reads its data as `new_format` does.
    """
    started = time.monotonic()
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(nullcontext() if trust_code is None else named_by_a_folder(trust_code))
        resolved = load_recipe(recipe, data, overrides)
        hardware = hardware_for(resolved)
        console = console if console and hardware.is_main else Console(quiet or not hardware.is_main)
        enter(signals_raised())
        enter(hardware.in_use())

        # Claimed first, so that a taken folder is refused before any slow work.
        folder = None if out is None else enter(RunFolder.claim(Path(out), hardware, resume))
        record, finished = (folder.read("run.json"), folder.read("result.json")) if folder else (None, None)
        if folder and record:
            with in_file(resolved.source):
                refuse_changed_recipe(as_resolved_today(record["recipe"]), resolved.to_table())
            if finished and not awaits_export(folder.path):
                say_finished(folder.path, console if summary else Console(quiet=True))
                return folder.path, finished
            hardware.precision = record["precision"]

        began = first_format(record) if record else new_format
        parts, plan, provenance = enter(built(resolved, hardware, console, record and record.get("choices", {}), began))
        contents = provenance.contents(resolved, parts)
        refuse_changed_contents(record["contents"] if record else {}, contents)
        record_as_own(provenance.all_code(resolved))

        if folder is None:
            path = hardware.on_main(lambda: new_folder(Path(resolved.source).stem))
            folder = enter(RunFolder.claim(path, hardware, resume=False))
        begun = {"contents": contents, "precision": hardware.precision, "choices": provenance.choices}
        with (
            resumable(folder.path) if summary else nullcontext(),
            in_file(resolved.source),
            explained(),
            folder.begun(resolved.to_table(), {"first_format": began, **begun}),
        ):
            result = finished or distil(parts, plan, provenance, folder, started)
        if summary and not finished:
            show_result(parts, result, folder.student, resolved.report)
        if resolved.export:
            hardware.on_main(lambda: export_as_planned(resolved, parts, folder.path, summary))
        return folder.path, result
