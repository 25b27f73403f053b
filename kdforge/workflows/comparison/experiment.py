"""One recipe in a comparison: its parts, and the runs that stand for it."""

import json
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kdforge.artifacts.contents import student_identity
from kdforge.artifacts.record import ONLY_OUTPUT, read_json, refuse_changed_recipe
from kdforge.artifacts.student import load_student
from kdforge.data.unseen import validation_contents
from kdforge.engine.evaluation import Evaluation
from kdforge.engine.plan import Job
from kdforge.engine.scores import Scores, shown
from kdforge.recipe.load import as_resolved_today
from kdforge.recipe.schema import Table
from kdforge.runtime.errors import Diverged, UserError
from kdforge.runtime.files import digest
from kdforge.workflows.audition import optional_terms
from kdforge.workflows.baseline import baseline_tables, best_factor, trains_of, with_rates
from kdforge.workflows.comparison.outcome import Baseline, Entry, Trial
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge.workflows.run import start


@dataclass
class Experiment:
    """Every run, the baseline's too, is scored here with this recipe's evaluators and teacher."""

    name: str
    job: Job
    seeds: int
    processes: int
    quiet: bool
    first_format: int
    _teacher_seconds: float = 0.0

    def check(self) -> None:
        job, scores = self.job, Scores(self.job.task)
        if job.split.labelled.sum() < 2 or job.data.val.labelled.sum() < 2:
            raise UserError("a comparison needs labels, both to train the student alone and to score it.", "data")
        examples, targets = job.examples(job.data.val)
        with examples.trying(scores, examples.new_reads()) as outputs:
            scores.update(*outputs, targets)
        if scores.of("student") is None:
            raise UserError(f'the task "{job.recipe.task.use}" gives this student no score to compare.', "data")

    @property
    def validation(self) -> str:
        """A hash of the samples that it is scored on."""
        data = self.job.data
        return digest(list(validation_contents(data).values()), data.classes)

    def baseline_folder(self, comparison: Path) -> str:
        """The same name for recipes that can share a baseline, wherever their data lies."""
        variants = baseline_tables(self.job)
        for run in comparison.glob("baseline-*/*/run.json") if self.first_format == 1 else ():  # named another way
            with suppress(UserError):
                refuse_changed_recipe(
                    as_resolved_today((read_json(run) or {})["recipe"]), as_resolved_today(variants[0])
                )
                return run.parent.parent.name
        tables = [each | dict.fromkeys(ONLY_OUTPUT) | {"data": each["data"] | {"path": ""}} for each in variants]
        key = digest(json.dumps(tables, sort_keys=True), self.job.data.contents(), student_identity(self.job))
        return f"baseline-{key[:8]}"

    def fit_teacher(self) -> None:
        started = time.monotonic()
        fit_teacher(self.job)
        Evaluation(self.job)  # stores its outputs on the validation set
        self._teacher_seconds = time.monotonic() - started

    def baseline(self, name: str, folder: Path) -> Baseline:
        """The first seed picks the rate, and then the augmentation. The other seeds repeat that choice."""
        variants = baseline_tables(self.job)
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
            tried[setting(variant, factor)] = mean = float(trials[variant, factor].student.mean())
            return mean

        factor = best_factor(score)
        for variant in range(1, len(variants)):
            score(factor, variant)
        if not trials:
            raise UserError("the student alone diverges at every rate that was tried. Lower it.", "train.lr")
        best = max(trials, key=lambda key: trials[key].student.mean())
        others = [run(*best, seed) for seed in range(1, self.seeds)]
        return Baseline(name, setting(*best), tried, [trials[best], *others])

    def entry(self, baseline: Baseline, folder: Path) -> Entry:
        job, tables = self.job, self.job.recipe.to_table()
        advice = job.task.weak_teacher_advice(tables.get("teacher", {}))
        teacher = self._scored(baseline.trials[0].folder, baseline.trials[0].record).teacher
        alone = float(np.mean([trial.student for trial in baseline.trials]))
        if teacher is not None and teacher.mean() <= alone:
            figures = f"{shown(job.task, teacher.mean())} against {shown(job.task, alone)}"
            job.console.warn(f"the teacher is no better than the student alone ({figures}): {advice}.")
        if "teacher" in tables:  # the seeds share the store
            tables["teacher"] = ({"cache": True} if self.seeds > 1 else {}) | tables["teacher"]
            if not optional_terms(job):  # an audition could only warn, and the baseline has done that
                tables["teacher"]["audition"] = 0
        trials = [self._trial(tables, seed, folder / f"seed-{seed}", self.name) for seed in range(self.seeds)]
        seconds = self._teacher_seconds + sum(trial.record["timings"]["store"] for trial in trials)
        return Entry(self.name, trials, baseline, seconds, advice)

    def _trial(self, tables: Table, seed: int, folder: Path, title: str) -> Trial:
        self.job.console.note(f"== {title}, seed {seed + 1} of {self.seeds}")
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
        job = self.job
        job = replace(job, student=load_student(folder, job.console)[0].to(job.hardware.device))
        scores, reporters = Scores(job.task), job.reporters()
        metrics = Evaluation(job)(final=True, observers=[scores, *reporters])
        student = scores.of("student")
        assert student is not None, "`check` has seen to that"
        return Trial(folder, record, metrics, student, scores.of("teacher"), reporters)
