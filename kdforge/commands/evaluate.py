"""`kdforge eval`: scores a finished run's student."""

import json
from contextlib import closing
from pathlib import Path

from kdforge.commands.execute import explained
from kdforge.commands.run import PathLike
from kdforge.commands.summary import show_metrics
from kdforge.console import Console
from kdforge.errors import UserError, in_file
from kdforge.files import cache_folder
from kdforge.parts.data import DataContext
from kdforge.recipe.load import load_scoring_recipe
from kdforge.run_folder.record import FORMAT, read_json
from kdforge.run_folder.student import load_student
from kdforge.training.evaluation import Evaluation
from kdforge.training.hardware import Hardware
from kdforge.training.job import Job


def evaluate(folder: PathLike, data: PathLike | None = None, as_json: bool = False) -> None:
    """On the run's own validation set, or on `data`. The teacher isn't loaded, so its metrics aren't repeated."""
    console, hardware = Console(), Hardware()
    student, _, classes = load_student(Path(folder), console)
    record = read_json(Path(folder) / "run.json")
    if record is None:
        raise UserError(f"{folder} holds a student alone. Give the whole run's folder.")
    recipe, is_other_data = load_scoring_recipe(record["recipe"], str(folder), data)
    with in_file(recipe.source), explained():
        dataset = recipe.data.build(DataContext(console, classes, scoring_everything=is_other_data))
        job = Job(recipe, hardware, console, cache_folder(), dataset, dataset.val, student.to(hardware.device))
        job.dry_run()
        with closing(job):
            metrics = Evaluation(job)(final=True)
    if not metrics:
        raise UserError("there is nothing to measure without the teacher: the data has no labels.")
    if as_json:
        print(json.dumps({"format": FORMAT, "samples": {"val": len(dataset.val)}, "metrics": metrics}, indent=2))
    else:
        show_metrics(console, {"student": student.describe()}, metrics)
        console.say(f"Measured on {len(dataset.val):,} samples.")
