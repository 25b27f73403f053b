"""`kdforge calibrate`: fits a finished student's confidence."""

from contextlib import closing
from pathlib import Path

from kdforge.commands.finished import scoring_job
from kdforge.commands.run import PathLike
from kdforge.commands.summary import show_metrics
from kdforge.console import Console
from kdforge.report.page import replace_panel
from kdforge.report.run_report import metrics_panel
from kdforge.run_folder.folder import RunFolder
from kdforge.run_folder.student import load_student
from kdforge.training.evaluation import Evaluation, calibrate_student


def calibrate(folder: PathLike, *, data: PathLike | None = None, quiet: bool = False) -> dict[str, float]:
    """Change the run's student in place, as `kdforge calibrate` does. Its confidences move, and its labels don't."""
    console, path = Console(quiet), Path(folder)
    student, _, classes = load_student(path, console)
    with (
        closing(scoring_job(path, student, classes, data, console)) as job,
        RunFolder.claim(path, job.hardware, resume=True) as run,
    ):
        metrics = calibrate_student(job)
        run.save_student(student, student.origin or {})
        if result := run.read("result.json"):
            result["metrics"] |= metrics | (Evaluation(job)(final=True) if data is None else {})
            run.write("result.json", result)
            replace_panel(path, metrics_panel(result))
        if exported := run.read("exports.json"):
            console.warn(f"these keep the old confidences until you export them again: {', '.join(exported['files'])}")
    show_metrics(console, {"student": student.describe()}, metrics)
    return metrics
