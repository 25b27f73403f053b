"""One recipe in a comparison: its parts, and the runs that stand for it."""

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
from kdforge.artifacts.student import load_student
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
from kdforge.workflows.baseline import baseline_tables, best_factor, trains_of, with_rates
from kdforge.workflows.comparison.outcome import Baseline, Entry, Trial
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge.workflows.start import start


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
    _teacher_seconds: float = 0.0

    def check(self) -> None:
        data, scores = self.parts.data, Scores(self.parts.task)
        if data.train.labelled.sum() < 2 or data.val.labelled.sum() < 2:
            raise UserError("a comparison needs labels, both to train the student alone and to score it.", "data")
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
        aggregate = self.parts.task.aggregate
        tried: dict[str, float | None] = {}
        trials: dict[tuple[int, float], Trial] = {}

        def setting(variant: int, factor: float) -> str:
            lr = f"lr {trains_of(variants[variant])[0]['lr'] * factor:g}"
            return f"{lr}, plain augmentation" if variant else lr

        def run(variant: int, factor: float, seed: int) -> Trial:
            place = folder / f"{setting(variant, factor)} seed {seed}".replace(",", "").replace(" ", "-")
            return self._trial(
                with_rates(variants[variant], factor), seed, place, f"{name}, {setting(variant, factor)}"
            )

        def score(factor: float, variant: int = 0) -> float:
            try:
                trials[variant, factor] = run(variant, factor, 0)
            except Diverged:
                tried[setting(variant, factor)] = None
                return -math.inf
            tried[setting(variant, factor)] = total = float(aggregate(trials[variant, factor].student))
            return total

        factor = best_factor(score)
        for variant in range(1, len(variants)):
            score(factor, variant)
        if not trials:
            raise UserError("the student alone diverges at every rate that was tried. Lower it.", "train.lr")
        best = max(trials, key=lambda key: aggregate(trials[key].student))
        others = [run(*best, seed) for seed in range(1, self.seeds)]
        return Baseline(name, setting(*best), tried, [trials[best], *others])

    def entry(self, baseline: Baseline, folder: Path) -> Entry:
        task, tables = self.parts.task, self.plan.recipe.to_table()
        advice = task.weak_teacher_advice(tables.get("teacher", {}))
        teacher = self._scored(baseline.trials[0].folder, baseline.trials[0].record).teacher
        alone = float(np.mean([task.aggregate(trial.student) for trial in baseline.trials]))
        if teacher is not None and task.aggregate(teacher) <= alone:
            figures = f"{shown(task, task.aggregate(teacher))} against {shown(task, alone)}"
            self.parts.console.warn(f"the teacher is no better than the student alone ({figures}): {advice}.")
        if "teacher" in tables:  # the seeds share the store
            tables["teacher"] = ({"cache": True} if self.seeds > 1 else {}) | tables["teacher"]
            if not optional_terms(self.parts, self.plan):  # an audition could only warn, and the baseline has done that
                tables["teacher"]["audition"] = 0
        trials = [self._trial(tables, seed, folder / f"seed-{seed}", self.name) for seed in range(self.seeds)]
        seconds = self._teacher_seconds + sum(trial.record["timings"]["store"] for trial in trials)
        return Entry(self.name, task, trials, baseline, seconds, advice)

    def _trial(self, tables: Table, seed: int, folder: Path, title: str) -> Trial:
        self.parts.console.note(f"== {title}, seed {seed + 1} of {self.seeds}")
        tables = tables | {"seed": tables["seed"] + seed}
        result = start(
            self.processes,
            recipe=tables,
            out=folder,
            resume=True,
            quiet=self.quiet,
            summary=False,
            new_format=self.first_format,
        )
        return self._scored(result.folder, result.record)

    def _scored(self, folder: Path, record: Table) -> Trial:
        loaded = load_student(folder, self.parts.console)[0]
        parts = replace(self.parts, student=loaded.to(self.parts.hardware.device))
        scores, reporters = Scores(parts.task), reporters_of(self.plan.recipe, parts.task, parts.data)
        metrics = Evaluation(parts, self.plan)(final=True, observers=[scores, *reporters])
        student = scores.of("student")
        assert student is not None, "`check` has seen to that"
        return Trial(folder, record, metrics, student, scores.of("teacher"), reporters)
