"""From measurements to the models, the views and the epochs of a run."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdforge import Candidate, Console, Screen, Screened, Task, UserError
from kdforge_plugins.classify.evidence import MOST_SAMPLES
from kdforge_plugins.vision.classify import scarce
from kdforge_plugins.vision.classify.survey import Survey

_SCREENING_SECONDS, _TEACHER_SECONDS, _STUDENT_SECONDS = 75, 600, 780
_LEAST_GUESSED = 2000
_LEAST_VIEWS, _LEAST_EPOCHS, _MOST_EPOCHS = 2, 5, 100


@dataclass(frozen=True)
class Plan:
    """`seconds` is None where a speed is unknown."""

    teacher: Candidate
    student: Candidate
    views: int
    epochs: int
    seconds: float | None


@dataclass(frozen=True)
class Budget:
    """What a run would like, and what the time allows. Arithmetic in float32 is given twice the time."""

    samples: int
    batch_size: int
    hardware: dict[str, Any]
    small: bool = False
    most_views: int = 16
    pooled: int = 0

    @property
    def on_gpu(self) -> bool:
        return self.hardware["device"] == "cuda"

    @classmethod
    def of(cls, survey: Survey, hardware: dict[str, Any]) -> Budget:
        """With scarce labels, the time for more views goes to guessing them."""
        most_views = 4 if survey.is_scarce else 16
        return cls(survey.samples, survey.batch_size, hardware, survey.small, most_views, survey.pooled)

    def guessed_samples(self, speed: float) -> int:
        """How many a guide of this speed has time for."""
        return max(_LEAST_GUESSED, int(min(self._passes(_TEACHER_SECONDS, speed), 1) * self.samples))

    def _passes(self, seconds: float, speed: float) -> float:
        # A GPU's run has workers that the timing lacks, and is quick enough anyway.
        if self.on_gpu or not speed:
            return math.inf
        return seconds * (2 if self.hardware["precision"] == "fp32" else 1) * speed / self.samples

    def epochs(self, speed: float) -> int:
        steps = 6000 if self.on_gpu else 750 if self.small else 1500  # small images gain little from more
        wanted = math.ceil(steps * self.batch_size / (self.samples - self.pooled))
        least = 2 * _LEAST_EPOCHS if self.on_gpu else _LEAST_EPOCHS
        return int(np.clip(min(wanted, self._passes(_STUDENT_SECONDS, speed)), least, _MOST_EPOCHS))

    def views(self, speed: float, epochs: int) -> int:
        return max(_LEAST_VIEWS, round(min(self._passes(_TEACHER_SECONDS, speed), self._wanted_views(epochs))))

    def _wanted_views(self, epochs: int) -> int:
        return min(max(4, math.ceil(epochs / 4)), 16 if self.on_gpu else min(10, self.most_views))

    def too_slow(self, teacher: Screened) -> bool:
        return self._passes(_TEACHER_SECONDS, teacher.speed) < 2 * _LEAST_VIEWS

    def worth(self, teacher: Screened, epochs: int) -> float:
        return teacher.worth(self._passes(_TEACHER_SECONDS, teacher.speed), self._wanted_views(epochs))


def plan_for(
    task: Task,
    data: Any,
    teachers: list[Candidate],
    students: list[Candidate],
    pinned: set[str],
    budget: Budget,
    console: Console,
) -> Plan:
    """Takes the first student that loads, and the teacher of most worth. A `pinned` role must load."""
    with Screen.open(task, data, [*students, *teachers], budget.hardware["precision"], console) as screen:
        student, model = _first_available(students, screen, "student" in pinned)
        student_speed = screen.student_speed(model) if model else 0.0
        try:
            screened = screen.teachers(teachers, model and model.input_form, budget.too_slow, _SCREENING_SECONDS)
        except UserError:
            if "teacher" in pinned:
                raise
            screened = [Screened(teachers[0])]
    epochs = budget.epochs(student_speed)
    best = max(screened, key=lambda row: budget.worth(row, epochs) if row.score is not None else -1 - bool(row.remark))
    views = budget.views(best.speed, epochs)
    if best.speed:
        _show(screened, best, screen.samples, task.score.replace("top1", "top-1"), console)
    for role, candidate, speed in (("teacher", best.candidate, best.speed), ("student", student, student_speed)):
        if not speed:
            console.say(f"No {role} could be loaded, so {candidate.name} is taken unmeasured. A run will download it.")
    passes = ((views, best.speed), (epochs, student_speed))
    seconds = sum(count * budget.samples / speed for count, speed in passes) if best.speed and student_speed else None
    return Plan(best.candidate, student, views, epochs, seconds)


def plan_to_spread(
    task: Task,
    data: Any,
    members: scarce.Members,
    students: list[Candidate],
    pinned: set[str],
    budget: Budget,
    console: Console,
) -> Plan:
    """Takes the first teacher that loads. The guide must load if "guide" is pinned, or if there are no labels."""
    (teachers, guide), guide_speed = members, 0.0
    with Screen.open(task, data, [*students, *teachers], budget.hardware["precision"], console) as screen:
        student, model = _first_available(students, screen, "student" in pinned)
        student_speed, form = screen.student_speed(model) if model else 0.0, model and model.input_form
        teacher, built = _first_available(teachers, screen, "teacher" in pinned)
        speed = screen.teacher_speed(screen.build(teacher, form)) if built else 0.0
        try:
            guide_speed = screen.teacher_speed(screen.build(guide, form)) if guide else 0.0
        except UserError as fault:
            if "guide" in pinned or not data.train.labelled.any():
                raise
            guide = None
            console.say(f"The classes' names are not used: {fault}")
    epochs = budget.epochs(student_speed)
    views, guessed = budget.views(speed, epochs), min(budget.guessed_samples(guide_speed or speed), MOST_SAMPLES)
    by_name = f", with {guide.name}'s guesses from the classes' names" if guide else ""
    console.say(f"With few labels or none, the teacher is {teacher.name} on labels spread among neighbours{by_name}.")
    work = ((views + 1) * budget.samples, speed), (epochs * budget.samples, student_speed)
    seconds = sum(count / each for count, each in work) if speed and student_speed else None
    seconds = seconds and seconds + (min(guessed, budget.samples) / guide_speed if guide_speed else 0)
    options = {"samples": guessed} if guessed < min(budget.samples, MOST_SAMPLES) else {}
    return Plan(scarce.spreading(teacher, guide, **options), student, views, epochs, seconds)


def _first_available(students: list[Candidate], screen: Screen, pinned: bool) -> tuple[Candidate, Any]:
    for number, student in enumerate(students, 1):
        try:
            return student, screen.build(student)
        except UserError:
            if pinned and number == len(students):
                raise
    return students[0], None


def _show(screened: list[Screened], best: Screened, samples: int, score: str, console: Console) -> None:
    rows = (
        [
            row.candidate.name,
            row.candidate.variant,
            "" if row.score is None else f"{100 * row.score:.1f}",
            f"{row.speed:,.0f}" if row.speed else "",
            "chosen" if row is best else row.remark,
        ]
        for row in screened
    )
    console.table(["teacher", "input", f"probe's {score}", "samples/s", ""], rows)
    if samples:
        console.say(f"Cross-validated on {samples:,} training samples. A slower teacher leaves time for fewer views.")
