"""Scores a finished run's student."""

from pathlib import Path

from kdforge.engine.evaluation import Evaluation
from kdforge.engine.parts import Parts
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import PathLike
from kdforge.user_code.trust import named_by_a_folder
from kdforge.workflows.failures import explained
from kdforge.workflows.finished import open_student, prepare_scoring


def evaluate(
    folder: Path, data: PathLike | None, split: str, console: Console, trust_code: bool
) -> tuple[dict[str, float], Parts]:
    """On the run's own validation set, or on `data`. The teacher isn't loaded, so its metrics aren't repeated."""
    with named_by_a_folder(trust_code), explained():
        student, _, classes = open_student(folder, console)
        with prepare_scoring(folder, student, classes, data, console, split=split) as scoring:
            metrics = Evaluation(scoring.parts, scoring.plan)(final=True)
    if not metrics:
        raise UserError("there is nothing to measure without the teacher: the data has no labels.")
    return metrics, scoring.parts
