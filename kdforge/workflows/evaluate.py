"""`kdforge eval`: scores a finished run's student."""

import json
from contextlib import closing
from pathlib import Path

from kdforge.artifacts.record import FORMAT
from kdforge.engine.evaluation import Evaluation
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.user_code.trust import named_by_a_folder
from kdforge.workflows.failures import explained
from kdforge.workflows.finished import open_student, scoring_job
from kdforge.workflows.run import PathLike
from kdforge.workflows.summary import show_metrics

_SAMPLES = {"holdout": "held-out samples", "all": "samples"}


def evaluate(
    folder: PathLike, data: PathLike | None = None, split: str = "", as_json: bool = False, trust_code: bool = False
) -> None:
    """On the run's own validation set, or on `data`. The teacher isn't loaded, so its metrics aren't repeated."""
    console = Console()
    with named_by_a_folder(trust_code), explained():
        student, _, classes = open_student(Path(folder), console)
        with closing(scoring_job(Path(folder), student, classes, data, console, split=split)) as job:
            metrics, scored = Evaluation(job)(final=True), job.data
    if not metrics:
        raise UserError("there is nothing to measure without the teacher: the data has no labels.")
    if as_json:
        about = {"split": scored.val_name, "left_out": dict(scored.left_out), "findings": scored.findings}
        print(
            json.dumps({"format": FORMAT, "samples": {"val": len(scored.val)}, **about, "metrics": metrics}, indent=2)
        )
    else:
        show_metrics(console, {"student": student.describe()}, metrics)
        samples = _SAMPLES.get(scored.val_name, f"samples of the {scored.val_name} split")
        console.say(" ".join([f"Measured on {len(scored.val):,} {samples}.", *scored.findings]))
