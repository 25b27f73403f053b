"""`kdforge export`."""

from contextlib import closing
from pathlib import Path

from kdforge.artifacts.student import load_student
from kdforge.recipe.options import validate
from kdforge.recipe.schema import Export
from kdforge.runtime.console import Console
from kdforge.user_code.trust import named_by_a_folder
from kdforge.workflows.export_run import export_run
from kdforge.workflows.failures import explained
from kdforge.workflows.finished import scoring_job
from kdforge.workflows.run import PathLike


def export(
    folder: PathLike,
    *,
    format: str = Export.format,
    int8: bool = False,
    embedding: bool = False,
    max_drop: float = Export.max_drop,
    data: PathLike | None = None,
    out: PathLike | None = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> Path:
    """Write a finished run's student as one checked file, as `kdforge export` does. Returns its path."""
    settings = Export(
        **validate(Export, {"format": format, "int8": int8, "embedding": embedding, "max_drop": max_drop})
    )
    console, path = Console(quiet), Path(folder)
    with named_by_a_folder(trust_code), explained():
        student, _, classes = load_student(path, console)
        job = scoring_job(
            path, student, classes, data, console, must_score=False, with_training=int8 or student.quantised
        )
        with closing(job):
            return export_run(job, settings, path, None if out is None else Path(out))
