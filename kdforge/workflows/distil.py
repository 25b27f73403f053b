"""A run, from the built parts to the result."""

import platform
import time
from functools import partial
from importlib.metadata import version
from typing import Any

from kdforge.artifacts.card import write_card
from kdforge.artifacts.folder import RunFolder
from kdforge.artifacts.provenance import Provenance
from kdforge.artifacts.report.run_report import reporters_of, write_run_report
from kdforge.artifacts.student import origin_of
from kdforge.data.unseen import trained_on
from kdforge.engine.evaluation import Evaluation, calibrate_student, fit_facts
from kdforge.engine.loop import train
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.engine.preparation import prepare_inputs
from kdforge.engine.scores import Scores
from kdforge.engine.stage_state import Position
from kdforge.runtime.records import FORMAT
from kdforge.workflows.audition import auditioned
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge.workflows.transforms import apply_transforms

_PACKAGES = ("kdforge", "torch", "accelerate", "numpy")


def distil(parts: Parts, plan: Plan, provenance: Provenance, folder: RunFolder, started: float) -> dict[str, Any]:
    """Fit the teacher, train, evaluate, and write. Returns what `result.json` holds."""
    ready = time.monotonic()
    prepare_inputs(parts, plan)
    fitting, teacher = fit_teacher(parts, plan, provenance.inherited), parts.teacher.plugin
    reviews = parts.task.review_teacher(teacher, fitting) if teacher else []
    plan, audition = auditioned(parts, plan, provenance, folder)
    if not parts.hardware.on_main(folder.checkpoints.has_one):
        parts.task.start(parts.student, teacher, fitting)
    recipe, student, adapted = plan.recipe, parts.student, time.monotonic()

    position = train(parts, plan, folder.checkpoints, transform=partial(apply_transforms, recipe, parts))
    timings = {"setup": ready - started, "adapt": adapted - ready, "train": time.monotonic() - adapted}

    fit_facts(parts, plan)
    calibrated = calibrate_student(parts, plan) if recipe.calibrate else {}
    scores, reporters = Scores(parts.task), reporters_of(recipe, parts.task, parts.data)
    metrics = Evaluation(parts, plan)(final=True, observers=[scores, *reporters]) | calibrated

    folder.checkpoints.log.write({"step": position.step, "epoch": position.epoch, "final": True, **metrics})
    trained = trained_on(parts.data.train, student.input_form, provenance.inherited)
    origin = origin_of(student, recipe, parts.data, position.choices, provenance.code["student"], trained)
    folder.save_student(student, origin)
    result = _result(parts, plan, position, scores) | {"metrics": metrics, "audition": audition}
    timings |= {"total": time.monotonic() - started} | position.seconds
    result["timings"] = {name: round(seconds, 2) for name, seconds in timings.items()}
    if recipe.report and parts.hardware.is_main:
        panels = [panel for each in reporters for panel in each.panels()]
        write_run_report(folder.path, recipe, parts.task, result, [*reviews, *panels])
    if parts.hardware.is_main:
        write_card(folder.student, parts.task, result)
    folder.write("result.json", result)
    folder.checkpoints.remove()
    return result


def _result(parts: Parts, plan: Plan, position: Position, scores: Scores) -> dict[str, Any]:
    data, settings = parts.data, plan.recipe.stages[-1].train
    models: dict[str, Any] = {"teacher": parts.teacher.plugin, "student": parts.student}
    return {
        "format": FORMAT,
        "task": plan.recipe.task.use,
        "classes": data.classes,
        "samples": {"train": len(data.train), "labelled": int(data.train.labelled.sum()), "val": len(data.val)},
        "left_out": dict(data.left_out),
        "findings": list(data.findings),
        "models": {role: model.describe()["model"] for role, model in models.items() if model is not None},
        "licences": parts.hardware.on_main(
            lambda: {role: each.licence() for role, each in models.items() if each is not None}
        ),
        "scores": parts.hardware.on_main(lambda: {role: scores.total(role) for role in models}),
        "costs": parts.hardware.on_main(parts.costs),
        "weights": position.weights,
        "saved": {
            "choice": "best" if position.best_epoch else "last",
            "epoch": position.best_epoch or position.epoch,
            "by": settings.select,
            "withheld": len(plan.withheld),
            "averaged": bool(settings.ema),
        },
        "epochs": position.epoch,
        "steps": position.step,
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES},
        "hardware": parts.hardware.describe(),
    }
