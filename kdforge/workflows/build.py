"""From a recipe to its parts and its plan, so that mistakes show before any long work."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kdforge.api.data import DataContext, Dataset
from kdforge.api.models import Model, ModelContext, Student
from kdforge.api.outputs import present
from kdforge.api.teacher import Teacher
from kdforge.artifacts.export.exporting import Exporter
from kdforge.artifacts.provenance import Provenance
from kdforge.artifacts.report.run_report import reporters_of
from kdforge.artifacts.trained import check_untold, students_named_in, trained_by
from kdforge.data.loader import Loaders
from kdforge.data.unseen import add_finding, leave_out, seen_rows, set_aside, union, withhold
from kdforge.engine.dry_run import dry_run
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.engine.trackers import check_trackers
from kdforge.recipe.schema import Recipe
from kdforge.runtime.cache_users import using_cache
from kdforge.runtime.console import Console
from kdforge.runtime.errors import Problems, in_file, under
from kdforge.runtime.files import cache_folder
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.records import FORMAT
from kdforge.teacher.frozen import FrozenModel
from kdforge.teacher.identity import code_hashes
from kdforge.teacher.outputs import FrozenTeacher
from kdforge.user_code.importer import watching_imports
from kdforge.workflows.failures import explained
from kdforge.workflows.pool import draw_from_pool
from kdforge.workflows.transforms import try_transforms

_SHARE_TO_SELECT_ON = 0.1


def hardware_for(recipe: Recipe) -> Hardware:
    return Hardware(recipe.stages[0].train.precision, recipe.stages[0].train.workers)


@contextmanager
def built(
    recipe: Recipe,
    hardware: Hardware,
    console: Console,
    choices: dict[str, Any] | None = None,
    began: int = FORMAT,
    trial: bool = False,
    pools: bool = True,
) -> Iterator[tuple[Parts, Plan, Provenance]]:
    """`choices` are what the models chose when the run began, if it has begun, and `began` is its format then.

    A `trial` draws only a few samples from the data's pool, and without `pools` none are drawn.
    """
    check_trackers(recipe.trackers)
    provenance = Provenance(dict(choices or {}), has_begun=choices is not None)
    with _cache(recipe, hardware, console) as cache, closing(Loaders(hardware)) as loaders:
        with in_file(recipe.source), explained():
            # The first process goes first: it downloads and scans, and the others find that done.
            with hardware.accelerator.main_process_first():
                data, untold = open_data(recipe, provenance, console, began)
                student, teacher = _models(recipe, data, hardware, console, provenance)
            frozen = _frozen(recipe, teacher, hardware, cache, provenance)
            task = recipe.task.build(data.facts)
            parts = Parts(task, data, student.to(hardware.device), frozen, hardware, loaders, console)
            if began > 1 and not recipe.tuning:  # whose scores only choose
                check_untold(untold, data, console)
                leave_out(
                    data, seen_rows(data.val, provenance.inherited, student.input_form), "an earlier run", console
                )
            selects = began > 1 and any(stage.train.select for stage in recipe.stages)
            plan = _checked(recipe, parts, withholds=selects or task.fitting() is not None)
            if data.pool_size and frozen and pools:  # after the dry run, since it is long work
                draw_from_pool(parts, provenance.choose, trial)
                plan = replace(plan, split=data.train)
        yield parts, plan, provenance


def model_context(data: Dataset, hardware: Hardware, console: Console, provenance: Provenance) -> ModelContext:
    return ModelContext(
        data.classes, console, facts=data.facts, train=data.train, device=hardware.device, choose=provenance.choose
    )


@contextmanager
def _cache(recipe: Recipe, hardware: Hardware, console: Console) -> Iterator[Path]:
    """With `cache = false`, or a cache that can't be written to, what is stored lasts only as long as the run."""
    with using_cache() as is_writable, ExitStack() as stack:
        folder = cache_folder()
        if recipe.teacher and not is_writable:
            console.note(f"Can't write to {folder}, so the teacher's outputs are kept for this run only.")
        if recipe.teaching.cache is False or not is_writable:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kdforge-")))
        yield hardware.from_local_main(folder)


def open_data(recipe: Recipe, provenance: Provenance, console: Console, began: int) -> tuple[Dataset, list[Path]]:
    """Also returns the earlier students whose training samples can't be told."""
    place = recipe.data.options.get("path")
    earlier = {student: trained_by(student, place) for student in students_named_in(recipe.to_table())}
    provenance.inherited = union(list(earlier.values()))
    data = recipe.data.build(DataContext(console, trained=provenance.inherited, format=began))
    set_aside(data, recipe.tuning, recipe.most_samples, console)
    return data, [student for student, trained in earlier.items() if trained is None]


def _models(
    recipe: Recipe, data: Dataset, hardware: Hardware, console: Console, provenance: Provenance
) -> tuple[Student, Teacher | None]:
    problems, context = Problems(), model_context(data, hardware, console, provenance)
    student: Any = None
    teacher: Any = None
    with problems.under(), watching_imports() as provenance.code["student"]:
        hardware.seed(recipe.seed, "student")
        student = recipe.student.build(context)
    with problems.under(), watching_imports() as provenance.code["teacher"]:
        hardware.seed("teacher")  # not the run's seed: runs with other seeds share the teacher's store
        teacher = recipe.teacher and recipe.teacher.build(replace(context, student_form=student and student.input_form))
    problems.raise_any()
    if teacher and recipe.teacher:
        _name_the_nameless(teacher.models, recipe.teacher.use)
        with under("teacher"):
            teacher = recipe.task.build(data.facts).teacher_for(teacher, context)
    if takes_classes := teacher and teacher.own_classes and not data.classes:
        data.classes = list(teacher.own_classes)
        console.note(f"The data has no labels, so the student learns the teacher's {len(data.classes):,} classes.")
    if takes_classes or (teacher and teacher.own_facts):
        data.facts = {**data.facts, **teacher.own_facts}
        hardware.seed(recipe.seed, "student")
        student = recipe.student.build(replace(context, classes=data.classes, facts=data.facts))
    _name_the_nameless([student], recipe.student.use)
    return student, teacher


def _name_the_nameless(models: list[Any], name: str) -> None:
    for model in models:
        model.name = name if model.name == Model.name else model.name


def _frozen(
    recipe: Recipe, teacher: Teacher | None, hardware: Hardware, cache: Path, provenance: Provenance
) -> FrozenTeacher:
    if not (teacher and recipe.teacher):
        return FrozenTeacher(hardware, cache)
    code = code_hashes(recipe.teacher.factories(), provenance.code["teacher"], teacher.models)
    micro_batch = min(filter(None, (stage.train.micro_batch for stage in recipe.stages)), default=None)
    models = [FrozenModel(model, hardware, code, micro_batch) for model in teacher.models]
    return FrozenTeacher(hardware, cache, teacher, models, recipe.teaching.cache_gb)


def _checked(recipe: Recipe, parts: Parts, withholds: bool) -> Plan:
    data, console = parts.data, parts.console
    withheld = withhold(data.train, _SHARE_TO_SELECT_ON) if withholds else None
    plan = dry_run(recipe, parts, data.train, withheld, reporters_of(recipe, parts.task, data))
    if recipe.export:
        with under("export"):
            exporter = Exporter(recipe.task.use, parts.task, data, data.train, console, recipe.plugins)
            exporter.check(parts.student, recipe.export)
    parts.hardware.on_main(lambda: try_transforms(recipe, parts))
    for model in (parts.student, *(frozen.model for frozen in parts.teacher.models)):
        for sentence in data.train.findings(model.input_form):
            add_finding(data, sentence, console)
    if parts.teacher and not any(present(keys) for required in plan.stage_outputs for keys in required.teacher):
        console.warn("no loss reads the teacher, so the student learns from the labels alone.")
    if plan.evaluation_outputs.student.get("logits") and not any("logits" in r.student for r in plan.stage_outputs):
        console.warn("no loss reads the student's logits, so its classifier is not trained.")
    return plan
