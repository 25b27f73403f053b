"""Who takes part: the students that meet the budget, and the one teacher that they share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kdforge.api.candidates import Candidate
from kdforge.artifacts.export.exporting import MOST_CHECKED
from kdforge.recipe.load import load_recipe
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import cache_folder
from kdforge.runtime.hub import licence_of
from kdforge.teacher.outputs import stored_models
from kdforge.workflows.build import built
from kdforge.workflows.screening import Screen, Screened
from kdforge.workflows.searching.offers import Offers
from kdforge.workflows.searching.setting import Setting
from kdforge.workflows.searching.students import StudentTiming, Timed

_TIMING_SHARE, _LOADING_SHARE, _SCREENING_SHARE, RACE_SHARE = 0.1, 0.1, 0.04, 0.17  # of all the time
_TEACHER_SHARE = 0.45  # of what those and the closing work leave
_ENOUGH_VIEWS = 4  # more gain next to nothing in a short run
_LEAST_COVERED = 0.5  # of the samples; below it, the labels of the rest are worth more than a teacher
_FORWARD_SHARE = 0.4  # of a training step's time


@dataclass(frozen=True)
class Field:
    """`teacher` is None if none can be had in the time, and `most_samples` is set if it can't see them all."""

    entrants: list[Timed]
    timed: list[Timed]
    skipped: dict[str, str]
    teachers: list[Screened]
    screened_samples: int
    teacher: Screened | None
    most_samples: int | None
    methods: list[Candidate]
    licences: dict[str, str]


def field_of(setting: Setting, offers: Offers, screen: Screen) -> Field:
    journal = setting.journal
    if setting.task.imitates:
        if len(offers.teachers) != 1:
            raise UserError("name the one model that the student is to stand in for.", "--teacher")
        screen.aim_at(offers.teachers[0])
    setting.announce("Timing the students")
    timing = StudentTiming(setting.request, screen, setting.exporter, setting.console)
    entrants = timing.entrants(offers.students, lambda: journal.spent < _TIMING_SHARE * journal.total)
    overhead = trial_overhead(setting, entrants[0])
    reserve = closing_seconds(setting, entrants[0], overhead) + 2 * overhead
    if journal.left - reserve < journal.total / 3:
        minutes = math.ceil(1.5 * (journal.spent + reserve) / 60)
        fault = f"is too few to score and export a student on this data. Give {minutes:,} or more."
        raise UserError(fault, "--minutes")
    setting.announce("Screening the teachers")
    teachers, best, most = _teachers(setting, offers, screen, entrants[0], reserve + RACE_SHARE * journal.total)
    if setting.task.imitates and not best:
        raise UserError(f"is too few to run {offers.teachers[0].name} on this data. Give more.", "--minutes")
    models = [*(each.student for each in timing.timed), *(row.candidate for row in teachers if row.speed)]
    licences = {each.name: licence_of(each.hub) for each in models}
    return Field(entrants, timing.timed, timing.skipped, teachers, screen.samples, best, most, offers.methods, licences)


@contextmanager
def scored_against(setting: Setting, field: Field) -> Iterator[None]:
    """Keeps the teacher at hand, for a task whose scores read it."""
    if not (setting.task.imitates and field.teacher):
        yield
        return
    recipe = load_recipe(setting.tables_of(field.entrants[0].student, field.methods[0], field.teacher.candidate))
    with built(recipe, setting.hardware, Console(quiet=True), pools=False) as (parts, _, _):
        for model in parts.teacher.models:
            model.finalise()
        setting.teacher = parts.teacher
        yield


def _teachers(
    setting: Setting, offers: Offers, screen: Screen, student: Timed, reserve: float
) -> tuple[list[Screened], Screened | None, int | None]:
    """All of them, the best, and how many samples that one has time for, unless it has time for all."""
    journal, method, samples = setting.journal, offers.methods[0], len(setting.data.train) + setting.data.pool_size
    wanted = min(setting.settings_of(method).get("augment", {}).get("views") or _ENOUGH_VIEWS, _ENOUGH_VIEWS)
    stored = {each.title: _stored_views(setting, student, method, each, wanted) for each in offers.teachers}
    seconds = _SCREENING_SHARE * journal.total
    left_afterwards = journal.left - seconds

    def passes(row: Screened) -> float:
        """Over the training samples, after one over those that are scored."""
        seen = _TEACHER_SHARE * (min(journal.left, left_afterwards) - reserve) * row.speed
        return stored[row.candidate.title] + max(seen - len(setting.data.val) - len(setting.tuning.val), 0) / samples

    form = screen.build(student.student).input_form
    try:
        teachers = screen.teachers(
            offers.teachers, form, lambda row: passes(row) < wanted / 2, seconds, _LOADING_SHARE * journal.total
        )
    except UserError:
        if not all(name.startswith("+") for name in setting.request.teacher):
            raise
        teachers = [Screened(each, remark="not available") for each in offers.teachers]
    for row in teachers:
        row.remark = row.remark or "too slow here" * (passes(row) < _LEAST_COVERED)
    able = (row for row in teachers if not row.remark)
    best = max(able, key=lambda row: (passes(row) >= 1, row.worth(passes(row), wanted)), default=None)
    return teachers, best, int(passes(best) * samples) if best and passes(best) < 1 else None


def _stored_views(setting: Setting, student: Timed, method: Candidate, teacher: Candidate, most: int) -> int:
    """How many views earlier runs have left in the store. Finding out takes seconds, so a name must match first."""
    if Path(teacher.name).name not in {Path(name).name for name in stored_models(cache_folder())}:
        return 0
    with suppress(UserError):  # which the screening will meet too
        recipe = load_recipe(setting.tables_of(student.student, method, teacher))
        with built(recipe, setting.hardware, Console(quiet=True), pools=False) as (parts, plan, _):
            outputs = plan.teacher_outputs(parts)
            return next((view for view in range(most) if outputs.lacking(view)), most)
    return 0


def trial_overhead(setting: Setting, student: Timed) -> float:
    """A guess at a short run's seconds besides its steps: building the models, refitting, and scoring it twice."""
    samples = len(setting.tuning.train) + 2 * len(setting.tuning.val)
    return student.export_seconds * (2 + 2 * student.int8) + samples * _FORWARD_SHARE / student.speed


def closing_seconds(setting: Setting, student: Timed, overhead: float) -> float:
    """All that follows the winner's steps: its scores, its checked file, and the scores of two short runs."""
    val = len(setting.data.val)
    samples = 3 * val + 2 * min(val, MOST_CHECKED)
    return 2 * overhead + student.export_seconds * (1 + 2 * student.int8) + samples * _FORWARD_SHARE / student.speed
