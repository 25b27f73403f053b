"""Successive halving: short runs on the same stored outputs, of which the better half goes on to longer ones."""

import math
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kdforge.api.candidates import Candidate
from kdforge.engine.evaluation import Evaluation
from kdforge.engine.preparation import prepare_inputs
from kdforge.engine.scores import Difference, Scores, listed, paired_difference, shown
from kdforge.recipe.load import load_recipe
from kdforge.recipe.schema import Table, Train
from kdforge.runtime.errors import Diverged, UserError
from kdforge.workflows.baseline import is_untrained
from kdforge.workflows.build import built
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge.workflows.searching.field import RACE_SHARE, Field, trial_overhead
from kdforge.workflows.searching.setting import Setting, lasting
from kdforge.workflows.searching.students import MOST_ENTRANTS, Timed
from kdforge.workflows.start import start

_MOST_OF_A_RUN = 0.25  # of the epochs that are worth training for
_LEAST_STEPS = 4


@dataclass(frozen=True)
class Trial:
    """A short run in `folder`, with its `scores` on the withheld samples. `overhead` is its seconds besides steps."""

    entrant: Timed
    method: Candidate
    is_taught: bool
    round: int
    steps: int
    folder: str
    scores: list[Any]
    score: float
    step_seconds: float
    overhead: float

    @property
    def training(self) -> str:
        return self.method.name if self.is_taught else "the labels alone" if self.steps else "nothing"


@dataclass(frozen=True)
class Course:
    """`rounds` has each round's number of students and the seconds that each trains for."""

    rounds: list[tuple[int, float]]
    methods: int
    samples: int


def course_of(entrants: int, methods: int, seconds: float, overhead: float) -> tuple[list[tuple[int, float]], int]:
    """As many students, and then other methods, as leave half of the time for steps. Each round gets the same time."""

    def counts(first: int) -> list[int]:
        return [first, *counts(math.ceil(first / 2))] if first > 2 else [first]

    options = ((students, others) for students in range(entrants, 0, -1) for others in range(methods - 1, -1, -1))
    students, others = next(
        (each for each in options if 2 * overhead * (sum(counts(each[0])) + each[1] + 1) <= seconds), (1, 0)
    )
    *earlier, last = counts(students)
    challengers = others + 1  # which train as long as the last round's students, and include the student alone
    training = max(seconds - overhead * (sum(earlier) + last + challengers), seconds / 2)
    each_round = training / (len(earlier) + 1 + challengers / last)
    return [(count, each_round / count) for count in (*earlier, last)], others + 1


class Race:
    """`trials` grows as they end, so that a search that is stopped can tell its best so far."""

    def __init__(self, setting: Setting, field: Field) -> None:
        self._setting, self._field, self._journal = setting, field, setting.journal
        self.trials: list[Trial] = []
        self.teacher = field.teacher.candidate if field.teacher else None
        self.teacher_scores: list[Any] = []
        self._faults: list[str] = []

    def run(self) -> Trial:
        """Returns the winner."""
        self._course = self._journal.once("course", Course, self._plan)
        self.teacher_scores = self._journal.once("teacher", list[Any], self._fit_teacher)
        entrants, (usual, *others) = self._field.entrants[: self._course.rounds[0][0]], self._field.methods
        for number, (count, seconds) in enumerate(self._course.rounds, 1):
            ran = [self._trial(each, usual, number, self._steps(each, seconds)) for each in entrants[:count]]
            ranked = sorted(filter(None, ran), key=lambda trial: -trial.score)  # a tie goes to the likelier
            if not ranked:
                raise UserError("every trial failed." + "".join(f"\n  {fault}" for fault in self._faults))
            entrants = [trial.entrant for trial in ranked]
        if self.teacher:
            again = partial(self._trial, ranked[0].entrant, number=number, steps=ranked[0].steps)
            for method in others[: self._course.methods - 1]:
                again(method)
            again(usual, is_taught=False)
        return self.leader()

    def finalists(self) -> tuple[Trial | None, Trial | None]:
        """The leading student's taught trial and its trial alone, in the last round so far, where it has them.

        Withheld samples are few, so another method displaces the usual one only if it is measurably ahead.
        """
        latest = [trial for trial in self.trials if trial.round == self.trials[-1].round]
        usual = [
            trial for trial in latest if (trial.method, trial.is_taught) == (latest[0].method, latest[0].is_taught)
        ]
        best = max(usual, key=lambda trial: trial.score)
        for other in (trial for trial in latest if trial.is_taught and trial not in usual):
            best = other if self._gain(other.scores, best.scores).low > 0 else best
        if not best.is_taught:
            return None, best
        return best, next((trial for trial in latest if not trial.is_taught), None)

    def leader(self) -> Trial:
        """A weak teacher speeds up the first steps and holds back the last, so with one a draw goes to the labels."""
        taught, alone = self.finalists()
        if taught is None or alone is None:
            return taught or alone  # type: ignore[return-value]
        gain = self._gain(taught.scores, alone.scores)
        is_weak = bool(self.teacher_scores) and self._gain(self.teacher_scores, alone.scores).high < 0
        return alone if (gain.low <= 0 if is_weak else gain.high < 0) else taught

    def _gain(self, scores: list[Any], over: list[Any]) -> Difference:
        return paired_difference(self._setting.task, [np.array(scores, float)], [np.array(over, float)])

    def _plan(self) -> Course:
        setting, entrants = self._setting, self._field.entrants[:MOST_ENTRANTS]
        overhead = float(np.mean([trial_overhead(setting, each) for each in entrants]))
        methods = len(self._field.methods) if self.teacher else 1
        rounds, methods = course_of(len(entrants), methods, RACE_SHARE * self._journal.total, overhead)
        seen = max(int(rounds[-1][1] * entrants[0].speed), len(setting.tuning.train))
        most = (self._field.most_samples or math.inf) - len(setting.tuning.val)
        return Course(rounds, methods, max(2, int(min(seen, most))))

    def _tables(self, entrant: Timed, method: Candidate, is_taught: bool) -> Table:
        tables = self._setting.tables_of(entrant.student, method, self.teacher if is_taught else None)
        return tables | {"tuning": self._setting.tuning_share, "most_samples": self._course.samples}

    def _steps(self, entrant: Timed, seconds: float) -> int:
        train = Train(**self._setting.settings_of(self._field.methods[0]).get("train", {}))
        samples = min(self._course.samples, len(self._setting.data.train))
        most = _MOST_OF_A_RUN * train.epochs * samples * seconds / self._course.rounds[-1][1]
        return max(_LEAST_STEPS, int(min(seconds * entrant.speed, most) / min(train.batch_size, samples)))

    def _fit_teacher(self) -> list[Any]:
        """Before any trial, and with progress shown. Returns its scores on the withheld samples."""
        if not self.teacher:
            return []
        setting, scores = self._setting, Scores(self._setting.task)
        setting.announce(f"Running the teacher, {self.teacher.title}")
        recipe = load_recipe(lasting(self._tables(self._field.entrants[0], self._field.methods[0], True), 1, 1, 1))
        with built(recipe, setting.hardware, setting.console) as (parts, plan, provenance):
            prepare_inputs(parts, plan)
            fit_teacher(parts, plan, provenance.inherited)
            plan.teacher_outputs(parts).store([0], "Teacher on the training set")
            Evaluation(parts, plan)(observers=[scores])
        return listed(scores.of("teacher")) or []

    def _trial(
        self, entrant: Timed, method: Candidate, number: int, steps: int, is_taught: bool = True
    ) -> Trial | None:
        is_taught = is_taught and bool(self.teacher)
        place = self._field.entrants.index(entrant) + 1
        how = f"method-{self._field.methods.index(method) + 1}" if is_taught else "alone"
        folder = f"trials/round-{number}-student-{place}-{how}"
        run = partial(self._run, entrant, method, is_taught, number, steps, folder)
        if trial := self._journal.once(folder, Trial | None, run):  # type: ignore[arg-type]
            self.trials.append(trial)
        return trial

    def _run(
        self, entrant: Timed, method: Candidate, is_taught: bool, number: int, steps: int, folder: str
    ) -> Trial | None:
        setting, started = self._setting, time.monotonic()
        title = f"{entrant.title}, on {method.name if is_taught else 'the labels alone'}"
        if not is_taught and is_untrained(setting.task, setting.data.train):
            title, steps = f"{entrant.title}, as it starts", 0
        setting.announce(f"Round {number} of {len(self._course.rounds)}: {title}, for {steps:,} steps")
        tables = lasting(self._tables(entrant, method, is_taught), steps, steps, int(is_taught)) | {"report": False}
        try:
            run = start(1, recipe=tables, out=self._journal.path / folder, resume=True, quiet=True, summary=False)
            scores = setting.scores_of(run.folder, entrant.int8, setting.tuning)
        except (Diverged, UserError) as fault:
            self._faults.append(f"{title}: {fault}")
            setting.console.warn(f"dropping {self._faults[-1]}")
            return None
        score, training = float(setting.task.aggregate(scores)), run.record["timings"]["steps"]
        setting.console.note(
            f"{Path(folder).name}: {setting.trials_score} {shown(setting.task, score)} on withheld samples"
        )
        overhead = max(time.monotonic() - started - training - run.record["timings"]["store"], 0)
        return Trial(
            entrant, method, is_taught, number, steps, folder, listed(scores), score, training / max(steps, 1), overhead
        )
