"""From a recipe to a job: builds its parts and tries them together, so that mistakes show before any long work."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kdforge.api.data import DataContext, Dataset
from kdforge.api.models import ModelContext
from kdforge.artifacts.export.exporting import check_export
from kdforge.artifacts.record import FORMAT
from kdforge.artifacts.trained import students_named_in, trained_by
from kdforge.data.unseen import add_finding, check_untold, leave_out, seen_rows, union, withhold
from kdforge.engine.parts import Choices
from kdforge.engine.plan import Job, model_context
from kdforge.engine.trackers import check_trackers
from kdforge.recipe.schema import Recipe
from kdforge.runtime.console import Console
from kdforge.runtime.errors import Problems, under
from kdforge.runtime.hardware import Hardware
from kdforge.teacher.frozen import FrozenModel
from kdforge.teacher.identity import code_hashes
from kdforge.teacher.outputs import present
from kdforge.user_code.importer import watching_imports
from kdforge.user_code.sources import Code
from kdforge.workflows.transforms import try_transforms

_SHARE_TO_SELECT_ON = 0.1


def assemble(
    recipe: Recipe,
    hardware: Hardware,
    console: Console,
    store_root: Path,
    recorded: dict[str, Any] | None = None,
    first_format: int = FORMAT,
) -> Job:
    """`recorded` is what the models chose when the run began, if it has begun, in `first_format`."""
    choices = Choices(dict(recorded or {}), is_final=recorded is not None)
    check_trackers(recipe.trackers)
    # The first process goes first: it downloads and scans, and the others find that done.
    with hardware.accelerator.main_process_first():
        place = recipe.data.options.get("path")
        earlier = {student: trained_by(student, place) for student in students_named_in(recipe.to_table())}
        inherited = union(list(earlier.values()))
        data: Dataset = recipe.data.build(DataContext(console, trained=inherited, format=first_format))
        student, teacher, code = _models(recipe, data, hardware, model_context(data, console, hardware, choices))
    factories = recipe.teacher.factories() if recipe.teacher else []
    models = teacher.models if teacher else []
    teacher_code = code_hashes(factories, code["teacher"], models)
    frozen = [FrozenModel(model, hardware, teacher_code) for model in models]
    for each in frozen:
        each.most_at_once = min([each.block, *(stage.train.micro_batch or each.block for stage in recipe.stages)])
    job = Job(recipe, hardware, console, store_root, data, data.train, student.to(hardware.device), teacher, frozen)
    job.choices, job.code, job.inherited = choices, code, inherited
    if first_format > 1:
        check_untold([student for student, trained in earlier.items() if trained is None], data, console)
        leave_out(data, seen_rows(data.val, inherited, student.input_form), "an earlier run", console)
        if any(stage.train.select for stage in recipe.stages):
            job.withheld = withhold(data.train, _SHARE_TO_SELECT_ON)
    job.dry_run()
    if recipe.export:
        with under("export"):
            check_export(job, recipe.export)
    hardware.on_main(lambda: try_transforms(job))
    _remark(job)
    return job


def _models(
    recipe: Recipe, data: Dataset, hardware: Hardware, context: ModelContext
) -> tuple[Any, Any, dict[str, list[Code]]]:
    problems, code = Problems(), {}
    student: Any = None
    teacher: Any = None
    with problems.under(), watching_imports() as code["student"]:
        hardware.seed(recipe.seed, "student")
        student = recipe.student.build(context)
    with problems.under(), watching_imports() as code["teacher"]:
        hardware.seed("teacher")  # not the run's seed: runs with other seeds share the teacher's store
        teacher = recipe.teacher and recipe.teacher.build(replace(context, student_form=student and student.input_form))
    problems.raise_any()
    if teacher and teacher.own_classes and not data.classes:
        data.classes = list(teacher.own_classes)
        count = len(data.classes)
        context.console.note(f"The data has no labels, so the student learns the teacher's {count:,} classes.")
        hardware.seed(recipe.seed, "student")
        student = recipe.student.build(replace(context, classes=data.classes))
    return student, teacher, code


def _remark(job: Job) -> None:
    for model in (job.student, *(frozen.model for frozen in job.frozen)):
        for sentence in job.split.findings(model.input_form):
            add_finding(job.data, sentence, job.console)
    if job.teacher and not any(present(keys) for reads in job.stage_reads for keys in reads.teacher):
        job.console.warn("no loss reads the teacher, so the student learns from the labels alone.")
    if job.evaluation_reads.student.get("logits") and not any("logits" in reads.student for reads in job.stage_reads):
        job.console.warn("no loss reads the student's logits, so its classifier is not trained.")
