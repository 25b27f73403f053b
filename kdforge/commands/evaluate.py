"""`kdforge eval`: scores a finished run's student."""

import json
from contextlib import closing
from pathlib import Path

from kdforge.commands.execute import explained
from kdforge.commands.finished import open_student, scoring_job
from kdforge.commands.run import PathLike
from kdforge.commands.summary import show_metrics
from kdforge.console import Console
from kdforge.errors import UserError
from kdforge.run_folder.record import FORMAT
from kdforge.training.evaluation import Evaluation


def evaluate(folder: PathLike, data: PathLike | None = None, as_json: bool = False) -> None:
    """On the run's own validation set, or on `data`. The teacher isn't loaded, so its metrics aren't repeated."""
    console = Console()
    student, _, classes = open_student(Path(folder), console)
    with closing(scoring_job(Path(folder), student, classes, data, console)) as job, explained():
        metrics = Evaluation(job)(final=True)
    if not metrics:
        raise UserError("there is nothing to measure without the teacher: the data has no labels.")
    if as_json:
        print(json.dumps({"format": FORMAT, "samples": {"val": len(job.data.val)}, "metrics": metrics}, indent=2))
    else:
        show_metrics(console, {"student": student.describe()}, metrics)
        console.say(f"Measured on {len(job.data.val):,} samples.")
