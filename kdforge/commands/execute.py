"""What each process of a run does, from the recipe to the result."""

import errno
import platform
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from kdforge.commands.run import PathLike
from kdforge.commands.summary import say_finished, show_result
from kdforge.comparison.audition import after_audition, audition
from kdforge.console import Console
from kdforge.deploy.recording import export_run
from kdforge.errors import Interrupted, RunError, UserError, in_file, under
from kdforge.files import cache_folder, digest
from kdforge.measure.scores import Scores
from kdforge.recipe.load import as_resolved_today, load_recipe
from kdforge.recipe.schema import Recipe
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.report.run_report import write_run_report
from kdforge.run_folder.folder import RunFolder, new_folder
from kdforge.run_folder.record import FORMAT, awaits_export, refuse_changed_contents, refuse_changed_recipe
from kdforge.run_folder.student import load_student, origin_of
from kdforge.teacher.adaptation import fit_teacher
from kdforge.teacher.frozen import weights_digest
from kdforge.training.evaluation import Evaluation, calibrate_student
from kdforge.training.hardware import Hardware
from kdforge.training.job import Job, assemble
from kdforge.training.loop import train
from kdforge.training.signals import signals_raised

_PACKAGES = ("kdforge", "torch", "accelerate", "numpy")


def execute(
    recipe: RecipeLike,
    out: PathLike | None,
    resume: bool,
    quiet: bool,
    data: PathLike | None = None,
    overrides: Overrides = (),
    summary: bool = True,
) -> tuple[Path, dict[str, Any]]:
    """Without `summary`, the run is a part of something else, which says how it ended and how to continue."""
    started = time.monotonic()
    resolved = load_recipe(recipe, data, overrides)
    settings = resolved.stages[0].train
    hardware = Hardware(settings.precision, settings.workers)
    quiet = quiet or not hardware.is_main
    with ExitStack() as stack:
        stack.enter_context(signals_raised())
        stack.enter_context(hardware.own_random_numbers())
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

        store = stack.enter_context(store_root(resolved))
        with in_file(resolved.source), explained():
            job = assemble(resolved, hardware, Console(quiet), store, record and record.get("choices", {}))
        stack.callback(job.close)
        contents = contents_of(job)
        if record:
            refuse_changed_contents(record["contents"], contents)
        if folder is None:
            path = hardware.on_main(lambda: new_folder(Path(resolved.source).stem))
            folder = stack.enter_context(RunFolder.claim(path, hardware, resume=False))
        with resumable(folder.path) if summary else nullcontext(), in_file(resolved.source), explained():
            begun = {"contents": contents, "precision": hardware.precision, "choices": job.choices.made}
            folder.describe({"recipe": resolved.to_table(), **begun})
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
    folder.save_student(job.student, origin_of(job.student, job.recipe, job.data, position.choices))
    settings = job.recipe.stages[-1].train
    models: dict[str, Any] = {"teacher": job.teacher, "student": job.student}
    result = {
        "format": FORMAT,
        "task": job.recipe.task.use,
        "classes": job.data.classes,
        "samples": {"train": len(job.split), "labelled": int(job.split.labelled.sum()), "val": len(job.data.val)},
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
def store_root(recipe: Recipe) -> Iterator[Path]:
    """With `cache = false`, what the probe and the evaluations store lasts only as long as the run."""
    if recipe.teaching.cache is False:
        with tempfile.TemporaryDirectory(prefix="kdforge-") as scratch:
            yield Path(scratch, "teacher")
    else:
        yield cache_folder() / "teacher"


def contents_of(job: Job) -> dict[str, str]:
    """Hashes of what the recipe only points at."""
    recipe: Recipe = job.recipe
    contents = job.data.contents() | {"classes": digest(job.data.classes)}
    contents |= {f"the plugin {file}": digest(file.read_bytes()) for file in recipe.plugins}
    contents["the student's layers"] = digest([(name, t.shape) for name, t in job.student.state_dict().items()])
    return contents | {"the teacher's weights": digest([weights_digest(frozen.model) for frozen in job.frozen])}


@contextmanager
def resumable(path: Path) -> Iterator[None]:
    command = f"Continue with: kdforge resume {shlex.quote(str(path))}"
    try:
        yield
    except Interrupted as stop:
        raise Interrupted(f"Stopped. {command}", stop.exit_code) from None
    except RunError as error:
        raise (RunError(f"{error} {command}") if error.resumable else error) from error.__cause__


@contextmanager
def explained() -> Iterator[None]:
    """Turn the failures that a machine's limits cause into words that name the fix."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            advice = "Set train.micro_batch, or lower it: the losses still see the whole batch."
            raise RunError(f"out of memory. {advice}", resumable=True) from error
        raise
    except ValueError as error:
        if "more than 1 value per channel" in str(error):
            message = "batch norm got a single sample. Give each process and each train.micro_batch two or more."
            raise UserError(message, "train.batch_size") from error
        raise
    except (OSError, SafetensorError) as error:
        if isinstance(error, SafetensorError) or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise RunError(f"can't write to disk: {error}. The last checkpoint is whole.", resumable=True) from error
        raise
