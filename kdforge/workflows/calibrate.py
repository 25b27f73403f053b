"""Fits a finished student's confidence."""

import math
from pathlib import Path
from typing import cast

from kdforge.api.models import Origin
from kdforge.artifacts.card import write_card
from kdforge.artifacts.folder import RunFolder
from kdforge.artifacts.report.page import replace_panel
from kdforge.artifacts.report.run_report import metrics_panel
from kdforge.artifacts.student import load_student
from kdforge.engine.evaluation import Evaluation, calibrate_student
from kdforge.runtime.console import Console
from kdforge.runtime.files import PathLike
from kdforge.user_code.trust import named_by_a_folder
from kdforge.workflows.failures import explained
from kdforge.workflows.finished import is_own_validation, prepare_scoring
from kdforge.workflows.summary import show_metrics


def calibrate(
    folder: PathLike, *, data: PathLike | None = None, quiet: bool = False, trust_code: bool = False
) -> dict[str, float]:
    """Change the run's student in place, as `kdforge calibrate` does. Its confidences move, and its labels don't."""
    console, path = Console(quiet), Path(folder)
    student, _, classes = load_student(path, console, trust_code)
    with (
        named_by_a_folder(trust_code),
        explained(),
        prepare_scoring(path, student, classes, data, console) as scoring,
        RunFolder.claim(path, scoring.parts.hardware, resume=True) as run,
    ):
        parts, plan = scoring.parts, scoring.plan
        is_own = data is None and is_own_validation(parts.data, run.read("run.json") or {})
        before = {} if is_own else Evaluation(parts, plan)(final=True)
        metrics, after = calibrate_student(parts, plan), Evaluation(parts, plan)(final=True)
        run.save_student(student, cast(Origin, student.origin))
        if result := run.read("result.json"):
            # Figures from other samples can't stand for the run's, and those of the run's that have moved are stale.
            kept = {name: value for name, value in result["metrics"].items() if _is_same(before, after, name)}
            result["metrics"] = kept | metrics | (after if is_own else {})
            run.write("result.json", result)
            replace_panel(path, metrics_panel(result))
            if "licences" in result:  # which came with the card
                write_card(run.student, parts.task, result)
        if exported := run.read("exports.json"):
            console.warn(f"these keep the old confidences until you export them again: {', '.join(exported['files'])}")
    show_metrics(console, {"student": student.describe()}, metrics)
    return metrics


def _is_same(before: dict[str, float], after: dict[str, float], name: str) -> bool:
    return name not in before or math.isclose(before[name], after.get(name, math.nan), abs_tol=1e-4)
