"""One recipe in a comparison: its parts, and the runs that stand for it."""

import copy
import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kdforge.artifacts.provenance import Provenance
from kdforge.artifacts.record import ONLY_OUTPUT, refuse_changed_recipe
from kdforge.artifacts.report.run_report import reporters_of
from kdforge.artifacts.student import facts_of, load_student
from kdforge.data.unseen import validation_contents
from kdforge.engine.evaluation import Evaluation
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.engine.required_outputs import Examples
from kdforge.engine.scores import Scores, shown
from kdforge.recipe.load import as_resolved_today
from kdforge.recipe.schema import Table
from kdforge.runtime.errors import Diverged, UserError
from kdforge.runtime.files import digest
from kdforge.runtime.records import read_json
from kdforge.workflows.audition import optional_terms
from kdforge.workflows.baseline import baseline_tables, best_factor, is_untrained, trains_of, with_rates
from kdforge.workflows.comparison.outcome import Baseline, Entry, Trial, Tried
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge.workflows.start import Result, start

_TUNING_SHARE = 0.2


@dataclass
class Experiment:
    """Every run, the baseline's too, is scored here with this recipe's evaluators and teacher."""

    name: str
    parts: Parts
    plan: Plan
    provenance: Provenance
    seeds: int
    processes: int
    quiet: bool
    first_format: int
    tunes: bool
    _teacher_seconds: float = 0.0

    def check(self, has_rival: bool) -> None:
        data, scores = self.parts.data, Scores(self.parts.task)
        if self.parts.task.imitates and self.parts.teacher:
            return
        if data.val.labelled.sum() < 2:
            raise UserError("a comparison needs labels to score the students by, and validation has none.", "data")
        if data.train.labelled.sum() < 2 and (self.tunes or not has_rival):
            need = "to tune on" if has_rival else "to train the student alone. With none, give --against"
            raise UserError(f"a comparison needs labels {need}.", "data")
        examples = Examples(self.parts, data.val)
        with examples.trying(scores, examples.nothing_required()) as outputs:
            scores.update(*outputs, examples.targets)
        if scores.of("student") is None:
            raise UserError(f'the task "{self.plan.recipe.task.use}" gives this student no score to compare.', "data")

    @property
    def validation(self) -> str:
        """A hash of the samples that it is scored on."""
        data = self.parts.data
        return digest(list(validation_contents(data).values()), data.classes)

    def baseline_folder(self, comparison: Path) -> str:
        """The same name for recipes that can share a baseline, wherever their data lies."""
        variants = baseline_tables(self.plan, self.parts.task)
        for run in comparison.glob("baseline-*/*/run.json") if self.first_format == 1 else ():  # named another way
            with suppress(UserError):
                refuse_changed_recipe(
                    as_resolved_today((read_json(run) or {})["recipe"]), as_resolved_today(variants[0])
                )
                return run.parent.parent.name
        tables = [each | dict.fromkeys(ONLY_OUTPUT) | {"data": each["data"] | {"path": ""}} for each in variants]
        student = self.provenance.student_identity(self.plan.recipe, self.parts.student)
        key = digest(json.dumps(tables, sort_keys=True), self.parts.data.contents(), student)
        return f"baseline-{key[:8]}"

    def fit_teacher(self) -> None:
        started = time.monotonic()
        fit_teacher(self.parts, self.plan, self.provenance.inherited)
        Evaluation(self.parts, self.plan)  # stores its outputs on the validation set
        self._teacher_seconds = time.monotonic() - started

    def baseline(self, name: str, folder: Path) -> Baseline:
        """The first seed picks the rate, and then the augmentation. The other seeds repeat that choice."""
        variants = baseline_tables(self.plan, self.parts.task)
        if is_untrained(self.parts.task, self.plan.split):  # which no seed changes
            trial = self._trial(variants[0], 0, folder / "untrained", f"{name}, before any training")
            return Baseline(name, "untrained", {}, [trial] * self.seeds)
        tables, setting, tried = self._best_setting(variants, name, folder)
        places = (_place(folder, setting, f"seed {seed}") for seed in range(self.seeds))
        trials = [self._trial(tables, seed, place, f"{name}, {setting}") for seed, place in enumerate(places)]
        return Baseline(name, setting, tried, trials)

    def as_baseline(self, folder: Path) -> Baseline:
        """The recipe itself, for others to be measured against."""
        return Baseline(self.name, *self._own_trials(folder), is_recipe=True)

    def _best_setting(self, variants: list[Table], name: str, folder: Path) -> tuple[Table, str, Tried]:
        """By the first seed: on withheld training samples if the comparison `tunes`, and else on the validation set."""
        tried: Tried = {}
        settings: dict[str, Table] = {}

        def score(factor: float, variant: int = 0) -> float:
            tables = with_rates(variants[variant], factor)
            setting = f"lr {trains_of(tables)[0]['lr']:g}" + ", plain augmentation" * bool(variant)
            settings[setting], tried[setting] = tables, None
            with suppress(Diverged):
                tried[setting] = self._first_score(tables, setting, name, folder)
            return -math.inf if (total := tried[setting]) is None else total

        factor = best_factor(score)
        for variant in range(1, len(variants)):
            score(factor, variant)
        if not (scores := {setting: total for setting, total in tried.items() if total is not None}):
            raise UserError(f"{name} diverges at every rate that was tried. Lower it.", "train.lr")
        best = max(scores, key=scores.__getitem__)
        return settings[best], best, tried

    def _first_score(self, tables: Table, setting: str, name: str, folder: Path) -> float:
        if not self.tunes:
            trial = self._trial(tables, 0, _place(folder, setting, "seed 0"), f"{name}, {setting}")
            return float(self.parts.task.aggregate(trial.student))
        tables = {key: table for key, table in tables.items() if key != "export"}
        tables |= {"tuning": _TUNING_SHARE, "report": False, "calibrate": False}
        title = f"{name}, {setting}, on a part of the training samples"
        return self._run(tables, 0, _place(folder, setting, "tuning"), title).record["scores"]["student"]

    def entry(self, baseline: Baseline, folder: Path) -> Entry:
        task = self.parts.task
        advice = task.weak_teacher_advice(self.plan.recipe.to_table().get("teacher", {}))
        teacher = self._scored(baseline.trials[0].folder, baseline.trials[0].record).teacher
        alone = float(np.mean([task.aggregate(trial.student) for trial in baseline.trials]))
        if teacher is not None and not baseline.is_recipe and task.aggregate(teacher) <= alone:
            figures = f"{shown(task, task.aggregate(teacher))} against {shown(task, alone)}"
            self.parts.console.warn(f"the teacher is no better than the student alone ({figures}): {advice}.")
        setting, tried, trials = self._own_trials(folder)
        seconds = self._teacher_seconds + sum(trial.record["timings"]["store"] for trial in trials)
        return Entry(self.name, task, trials, baseline, seconds, advice, setting, tried)

    def _own_trials(self, folder: Path) -> tuple[str, Tried, list[Trial]]:
        tables, setting, tried = self.plan.recipe.to_table(), "", Tried()
        if "teacher" in tables:  # the runs share the store
            tables["teacher"] = ({"cache": True} if self.seeds > 1 or self.tunes else {}) | tables["teacher"]
            if not optional_terms(self.parts, self.plan):  # an audition could only warn, and the baseline has done that
                tables["teacher"]["audition"] = 0
        if self.tunes:
            tables, setting, tried = self._best_setting([tables], self.name, folder)
        trials = [self._trial(tables, seed, folder / f"seed-{seed}", self.name) for seed in range(self.seeds)]
        return setting, tried, trials

    def _trial(self, tables: Table, seed: int, folder: Path, title: str) -> Trial:
        result = self._run(tables, seed, folder, f"{title}, seed {seed + 1} of {self.seeds}")
        return self._scored(result.folder, result.record)

    def _run(self, tables: Table, seed: int, folder: Path, title: str) -> Result:
        self.parts.console.note(f"== {title}")
        return start(
            self.processes,
            recipe=tables | {"seed": tables["seed"] + seed},
            out=folder,
            resume=True,
            quiet=self.quiet,
            summary=False,
            new_format=self.first_format,
        )

    def _scored(self, folder: Path, record: Table) -> Trial:
        loaded = load_student(folder, self.parts.console)[0]
        data = copy.copy(self.parts.data)
        data.facts = facts_of(loaded)  # with what was fitted for this very student
        parts = replace(self.parts, data=data, student=loaded.to(self.parts.hardware.device))
        scores, reporters = Scores(parts.task), reporters_of(self.plan.recipe, parts.task, parts.data)
        metrics = Evaluation(parts, self.plan)(final=True, observers=[scores, *reporters])
        student = scores.of("student")
        if student is None:
            raise UserError("the validation samples are too few to score the students by.", "data")
        return Trial(folder, record, metrics, student, scores.of("teacher"), reporters)


def _place(folder: Path, setting: str, run: str) -> Path:
    return folder / f"{setting} {run}".replace(",", "").replace(" ", "-")
