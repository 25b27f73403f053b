"""Short runs before the real one, which find a teacher that is no better than the student alone, and act on that."""

import tempfile
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kdforge.api.models import ModelContext
from kdforge.api.outputs import present
from kdforge.artifacts.folder import RunFolder
from kdforge.artifacts.provenance import Provenance
from kdforge.artifacts.report.run_report import reporters_of
from kdforge.data.unseen import withhold
from kdforge.engine.checkpoints import Checkpoints
from kdforge.engine.dry_run import build_objective, dry_run
from kdforge.engine.evaluation import Evaluation
from kdforge.engine.loop import train
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.engine.required_outputs import Examples
from kdforge.engine.scores import Scores, paired_difference, shown
from kdforge.recipe.load import supervised_term
from kdforge.recipe.schema import Stage, Term
from kdforge.workflows.baseline import with_terms
from kdforge.workflows.build import model_context
from kdforge.workflows.fit_teacher import TeacherFitting

_WITHHELD_SHARE, _MOST_REFITTED = 0.2, 20_000


def auditioned(parts: Parts, plan: Plan, provenance: Provenance, folder: RunFolder) -> tuple[Plan, dict[str, Any]]:
    """The plan without the terms that were dropped, for as many steps, and the audition's record."""
    context = model_context(parts.data, parts.hardware, parts.console, provenance)
    record = folder.read("audition.json") or _audition(parts, plan, context)
    if record:
        record.pop("format", None)
        folder.write("audition.json", record)
    if not (dropped := record.get("dropped")):
        return plan, record

    def without_dropped(stage: Stage) -> Stage:
        terms = [term for term in stage.terms if not (term.is_optional and term.name in dropped)]
        return with_terms(plan, stage, terms or [supervised_term(plan.recipe, parts.task.baseline_options())])

    recipe = replace(plan.recipe, stages=list(map(without_dropped, plan.recipe.stages)))
    if not any(_reads_teacher(parts, stage, term) for stage in recipe.stages for term in stage.terms):
        recipe = replace(recipe, views=None)  # views repeat only for a teacher's sake
    return dry_run(recipe, parts, plan.split, plan.withheld, reporters_of(recipe, parts.task, parts.data)), record


def optional_terms(parts: Parts, plan: Plan) -> dict[str, Term]:
    """Those that the teacher could do harm through, and that the recipe doesn't insist on."""
    terms = ((stage, term) for stage in plan.recipe.stages for term in stage.terms)
    return {term.name: term for stage, term in terms if term.is_optional and _reads_teacher(parts, stage, term)}


def _reads_teacher(parts: Parts, stage: Stage, term: Term) -> bool:
    _, required = build_objective(replace(stage, terms=[term]), Examples(parts, parts.data.train), 1, tries=True)
    return any(map(present, required.teacher))


def _audition(parts: Parts, plan: Plan, context: ModelContext) -> dict[str, Any]:
    """The scores, the terms to drop, and both in words. Empty if it isn't asked for, or there are too few labels."""
    recipe, task, console, plugin = plan.recipe, parts.task, parts.console, parts.teacher.plugin
    if not (plugin and recipe.teacher and recipe.teaching.audition):
        return {}
    optional = optional_terms(parts, plan)
    # If it will choose, it may not look at the samples that the run reports on.
    rows = withhold(plan.split, _WITHHELD_SHARE) if optional else plan.withheld[:0]
    if plan.split.labelled.sum() - len(rows) < max(2, parts.hardware.world_size):
        return {}
    if optional:
        unaware = plugin.unaware_of(rows, TeacherFitting(parts, plan))
        parts = replace(parts, teacher=replace(parts.teacher, plugin=unaware))
    trials = _ShortRuns(parts, replace(plan, withheld=rows), context)

    steps, scores = trials.run([], "The student alone")
    alone, taught = parts.hardware.on_main(lambda: (scores.of("student"), scores.of("teacher")))
    if alone is None or taught is None:
        return {}
    student, teacher = float(task.aggregate(alone)), float(task.aggregate(taught))
    record: dict[str, Any] = {"steps": steps, "student": student, "teacher": teacher}
    figures = f"{shown(task, teacher)} against {shown(task, student)} after {steps:,} steps"
    figures += f", on {len(rows):,} withheld training samples" if optional else ""
    if teacher > student:
        finding = f"The teacher is ahead of a short run of the student alone ({figures})."
        console.note(finding)
        return record | {"finding": finding}
    # Withheld samples can have near twins in training, on which both models score so high that a few decide.
    if optional and not paired_difference(task, [taught], [alone]).high < 0:
        finding = f"The teacher is about level with a short run of the student alone ({figures}), so it is kept."
        console.note(finding)
        return record | {"finding": finding}
    action = f": {task.weak_teacher_advice(recipe.teacher.to_table())}"
    if optional:
        console.note(f"The teacher is behind the student alone ({figures}), so each loss that reads it gets a trial.")
        record |= trials.try_each(optional, alone)
        action = f", so {_in_words(record['dropped'], [name for name in optional if name not in record['dropped']])}"
    finding = f"The teacher is no better than the student alone ({figures}){action}."
    console.warn(finding)
    return record | {"finding": finding}


@dataclass(frozen=True)
class _ShortRuns:
    """They are scored on the plan's withheld rows, or on the validation set if there are none."""

    parts: Parts
    plan: Plan
    context: ModelContext

    def try_each(self, terms: dict[str, Term], alone: np.ndarray) -> dict[str, Any]:
        """A weak teacher speeds up the first steps and holds back the last, so only a measurable gain keeps a term."""
        parts, plan, recipe = self.parts, self.plan, self.plan.recipe
        epochs, own = (plan.schedule(stage).epochs for stage in (self._stage(list(terms.values())), recipe.stages[0]))
        if recipe.views:  # a trial repeats each view about as often as the run would
            plan = replace(plan, recipe=replace(recipe, views=max(1, round(recipe.views * epochs / own))))
        outputs = plan.teacher_outputs(parts)
        outputs.store(plan.views_to_store(0, epochs), "Teacher for the trials")  # in one pass for all the terms
        gains = {}
        for name, term in terms.items():
            _, scores = replace(self, plan=plan).run([term], f"Trying {name}")
            taught: Any = parts.hardware.on_main(partial(scores.of, "student"))
            gains[name] = paired_difference(parts.task, [taught], [alone])
        return {
            "gains": {name: gain.mean for name, gain in gains.items()},
            "dropped": [name for name, gain in gains.items() if gain.low <= 0],
        }

    def run(self, terms: list[Term], title: str) -> tuple[int, Scores]:
        """A new student, trained on the labels and these terms. Returns its steps, and its scores and the teacher's."""
        hardware, split, withheld, stage = self.parts.hardware, self.plan.split, self.plan.withheld, self._stage(terms)
        recipe = replace(self.plan.recipe.training_only(stage), views=self.plan.recipe.views if terms else None)
        hardware.seed(recipe.seed, "student")
        parts = replace(self.parts, student=recipe.student.build(self.context).to(hardware.device))
        plan, scores = dry_run(recipe, parts, split, withheld), Scores(parts.task)
        with (
            tempfile.TemporaryDirectory(prefix="kdforge-") as scratch,
            closing(Checkpoints(Path(scratch), hardware)) as checkpoints,
        ):
            train(parts, plan, checkpoints, title)
        if len(withheld):
            learned = np.setdiff1d(np.flatnonzero(split.labelled), withheld)
            parts.student.refit_head(split.unmixed(), np.random.default_rng(0).permutation(learned)[:_MOST_REFITTED])
        evaluation = Evaluation(parts, plan, split.unmixed(), withheld) if len(withheld) else Evaluation(parts, plan)
        evaluation(observers=[scores])
        return plan.schedule(stage).steps, scores

    def _stage(self, terms: list[Term]) -> Stage:
        recipe = self.plan.recipe
        labels = supervised_term(recipe, self.parts.task.baseline_options())
        stage = with_terms(self.plan, recipe.stages[0], [labels, *terms], recipe.teaching.audition)
        return replace(stage, train=replace(stage.train, select=None, patience=None, freeze=()), transforms={})


def _in_words(dropped: list[str], kept: list[str]) -> str:
    drops = f"drops {', '.join(dropped)}, which gained nothing measurable in short trials"
    keeps = f"keeps {', '.join(kept)}, which gained in short trials"
    return "the run " + ", and ".join([drops] * bool(dropped) + [keeps] * bool(kept))
