"""What each process of a run does, from the recipe to the result."""

import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kdforge.artifacts.contents import contents_of
from kdforge.artifacts.folder import RunFolder, new_folder
from kdforge.artifacts.record import (
    FORMAT,
    awaits_export,
    first_format,
    refuse_changed_contents,
    refuse_changed_recipe,
)
from kdforge.artifacts.report.run_report import write_run_report
from kdforge.artifacts.student import load_student, origin_of
from kdforge.data.unseen import trained_on
from kdforge.engine.evaluation import Evaluation, calibrate_student
from kdforge.engine.loop import train
from kdforge.engine.plan import Job
from kdforge.engine.preparation import prepare_inputs
from kdforge.engine.scores import Scores
from kdforge.recipe.load import as_resolved_today, load_recipe
from kdforge.recipe.schema import Recipe
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.runtime.cache_users import using_cache
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError, in_file, under
from kdforge.runtime.files import cache_folder
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.signals import signals_raised
from kdforge.user_code.trust import named_by_a_folder, record_as_own
from kdforge.workflows.audition import after_audition, audition
from kdforge.workflows.build import assemble
from kdforge.workflows.export_run import export_run
from kdforge.workflows.failures import explained, resumable
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge.workflows.run import PathLike
from kdforge.workflows.summary import say_finished, show_result

_PACKAGES = ("kdforge", "torch", "accelerate", "numpy")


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
) -> tuple[Path, dict[str, Any]]:
    """Without `summary`, the run is a part of something else, which says how it ended and how to continue.

    `trust_code` is set where the recipe comes from a run's folder. A new run splits its data as `new_format` does.
    """
    started = time.monotonic()
    with ExitStack() as stack:
        stack.enter_context(nullcontext() if trust_code is None else named_by_a_folder(trust_code))
        resolved = load_recipe(recipe, data, overrides)
        settings = resolved.stages[0].train
        hardware = Hardware(settings.precision, settings.workers)
        quiet = quiet or not hardware.is_main
        stack.enter_context(signals_raised())
        stack.enter_context(hardware.in_use())
        folder = None
        if out is not None:  # claimed first, so that a taken folder is refused before any slow work
            folder = stack.enter_context(RunFolder.claim(Path(out), hardware, resume))
        record = folder.read("run.json") if folder else None
        finished = folder.read("result.json") if folder and record else None
        if folder and record:
            with in_file(resolved.source):
                refuse_changed_recipe(as_resolved_today(record["recipe"]), resolved.to_table())
            if finished and not awaits_export(folder.path):
                say_finished(folder.path, quiet or not summary)
                return folder.path, finished
            hardware.precision = record["precision"]

        console, began = Console(quiet), first_format(record) if record else new_format
        store = stack.enter_context(store_root(resolved, hardware, console))
        with in_file(resolved.source), explained():
            job = assemble(resolved, hardware, console, store, record and record.get("choices", {}), began)
        stack.callback(job.close)
        contents = contents_of(job)
        if record:
            refuse_changed_contents(record["contents"], contents)
        record_as_own(job.all_code())
        if folder is None:
            path = hardware.on_main(lambda: new_folder(Path(resolved.source).stem))
            folder = stack.enter_context(RunFolder.claim(path, hardware, resume=False))
        with resumable(folder.path) if summary else nullcontext(), in_file(resolved.source), explained():
            begun = {"contents": contents, "precision": hardware.precision, "choices": job.choices.made}
            folder.describe({"recipe": resolved.to_table(), "first_format": began, **begun})
            folder.write_recipe(resolved.to_table())
            try:
                result = finished or _distil(job, folder, started)
            except UserError:
                folder.give_up_if_untrained()
                raise
        if summary and not finished:
            show_result(job, result, folder.student)
        if resolved.export:
            if hardware.is_main:
                job.student = load_student(folder.path, job.console)[0].to(hardware.device)
            with in_file(resolved.source), under("export"):
                hardware.on_main(partial(export_run, job, resolved.export, folder.path, None, summary))
        return folder.path, result


def _distil(job: Job, folder: RunFolder, started: float) -> dict[str, Any]:
    ready = time.monotonic()
    prepare_inputs(job)
    fit_teacher(job)
    auditioned = folder.read("audition.json") or audition(job)
    if auditioned:
        auditioned.pop("format", None)
        folder.write("audition.json", auditioned)
    job = after_audition(job, auditioned)
    adapted = time.monotonic()
    position = train(job, folder)
    trained = time.monotonic()
    calibrated = calibrate_student(job) if job.recipe.calibrate else {}
    scores, reporters = Scores(job.task), job.reporters()
    metrics = Evaluation(job)(final=True, observers=[scores, *reporters]) | calibrated
    folder.log({"step": position.step, "epoch": position.epoch, "final": True, **metrics})
    origin = origin_of(job.student, job.recipe, job.data, position.choices, job.code["student"], trained_on(job))
    folder.save_student(job.student, origin)
    settings = job.recipe.stages[-1].train
    models: dict[str, Any] = {"teacher": job.teacher, "student": job.student}
    result = {
        "format": FORMAT,
        "task": job.recipe.task.use,
        "classes": job.data.classes,
        "samples": {"train": len(job.split), "labelled": int(job.split.labelled.sum()), "val": len(job.data.val)},
        "left_out": dict(job.data.left_out),
        "findings": list(job.data.findings),
        "metrics": metrics,
        "models": {role: model.describe()["model"] for role, model in models.items() if model is not None},
        "scores": job.hardware.on_main(lambda: {role: scores.mean(role) for role in models}),
        "costs": job.hardware.on_main(job.costs),
        "audition": auditioned,
        "weights": position.weights,
        "saved": {
            "choice": "best" if position.best_epoch else "last",
            "epoch": position.best_epoch or position.epoch,
            "by": settings.select,
            "withheld": len(job.withheld),
            "averaged": bool(settings.ema),
        },
        "epochs": position.epoch,
        "steps": position.step,
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        "hardware": job.hardware.describe(),
        "timings": {
            "setup": round(ready - started, 2),
            "adapt": round(adapted - ready, 2),
            "train": round(trained - adapted, 2),
            "total": round(time.monotonic() - started, 2),
        }
        | {name: round(seconds, 2) for name, seconds in position.seconds.items()},
    }
    if job.recipe.report and job.hardware.is_main:
        panels = [panel for reporter in reporters for panel in reporter.panels()]
        write_run_report(folder.path, job.recipe, job.task, result, panels)
    folder.write("result.json", result)
    folder.checkpoints.remove()
    return result


@contextmanager
def store_root(recipe: Recipe, hardware: Hardware, console: Console) -> Iterator[Path]:
    """With `cache = false`, or a cache that can't be written to, what is stored lasts only as long as the run."""
    with using_cache() as is_writable, ExitStack() as stack:
        folder = cache_folder()
        if recipe.teacher and not is_writable:
            console.note(f"Can't write to {folder}, so the teacher's outputs are kept for this run only.")
        if recipe.teaching.cache is False or not is_writable:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kdforge-")))
        yield hardware.from_local_main(folder) / "teacher"
