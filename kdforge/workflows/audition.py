"""Short runs before the real one, which find a teacher with no lead, and the terms that are no use then."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kdforge.artifacts.folder import RunFolder
from kdforge.data.unseen import withhold
from kdforge.engine.evaluation import Evaluation
from kdforge.engine.loop import train
from kdforge.engine.plan import Job
from kdforge.engine.scores import Scores, paired_difference, shown
from kdforge.recipe.schema import Stage, Term
from kdforge.teacher.outputs import present
from kdforge.workflows.baseline import labels_term, with_terms
from kdforge.workflows.fit_teacher import Adaptation

_WITHHELD_SHARE, _MOST_REFITTED = 0.2, 20_000


def audition(job: Job) -> dict[str, Any]:
    """The scores, the terms to drop, and both in words. Empty if it isn't asked for, or there are too few labels."""
    recipe, hardware, labelled = job.recipe, job.hardware, np.flatnonzero(job.split.labelled)
    if not (job.teacher and recipe.teacher and recipe.teaching.audition):
        return {}
    optional = optional_terms(job)
    # If it will choose, it may not look at the samples that the run reports on.
    rows = withhold(job.split, _WITHHELD_SHARE) if optional else labelled[:0]
    if len(labelled) - len(rows) < max(2, hardware.world_size):
        return {}
    job = replace(
        job, withheld=rows, teacher=job.teacher.unaware_of(rows, Adaptation(job)) if optional else job.teacher
    )

    steps, scores = _short_run(job, [], "The student alone")
    alone, teacher = hardware.on_main(lambda: (scores.of("student"), scores.of("teacher")))
    if alone is None or teacher is None:
        return {}
    record: dict[str, Any] = {"steps": steps, "student": float(alone.mean()), "teacher": float(teacher.mean())}
    figures = f"{shown(job.task, teacher.mean())} against {shown(job.task, alone.mean())} after {steps:,} steps"
    figures += f", on {len(rows):,} withheld training samples" if optional else ""
    if teacher.mean() > alone.mean():
        finding = f"The teacher is ahead of a short run of the student alone ({figures})."
        job.console.note(finding)
        return record | {"finding": finding}
    action = f": {job.task.weak_teacher_advice(recipe.teacher.to_table())}"
    if optional:
        job.console.note(f"The teacher has no lead ({figures}), so each of its terms gets a trial.")
        record |= _try_each(job, optional, alone)
        action = f", so {_in_words(record['dropped'], [name for name in optional if name not in record['dropped']])}"
    finding = f"The teacher is no better than the student alone ({figures}){action}."
    job.console.warn(finding)
    return record | {"finding": finding}


def after_audition(job: Job, record: dict[str, Any]) -> Job:
    """The job without the dropped terms, for as many steps. Views repeat only for a teacher's sake."""
    if not (dropped := record.get("dropped")):
        return job

    def without_dropped(stage: Stage) -> Stage:
        terms = [term for term in stage.terms if not (term.is_optional and term.name in dropped)]
        return with_terms(job, stage, terms or [labels_term(job)])

    recipe = replace(job.recipe, stages=list(map(without_dropped, job.recipe.stages)))
    is_taught = any(_reads_teacher(job, stage, term) for stage in recipe.stages for term in stage.terms)
    return job.following(recipe if is_taught else replace(recipe, views=None))


def optional_terms(job: Job) -> dict[str, Term]:
    """Those that the teacher could do harm through, and that the recipe doesn't insist on."""
    terms = ((stage, term) for stage in job.recipe.stages for term in stage.terms)
    return {term.name: term for stage, term in terms if term.is_optional and _reads_teacher(job, stage, term)}


def _reads_teacher(job: Job, stage: Stage, term: Term) -> bool:
    examples, targets = job.examples(job.split)
    return any(map(present, job.objective(replace(stage, terms=[term]), examples, targets)[1].teacher))


def _try_each(job: Job, terms: dict[str, Term], alone: np.ndarray) -> dict[str, Any]:
    """A weak teacher speeds up the first steps and holds back the last, so only a measurable gain keeps a term."""
    epochs, own_epochs = job.length(_short_stage(job, list(terms.values())))[0], job.length(job.recipe.stages[0])[0]
    if views := job.recipe.views:  # a trial repeats each view about as often as the run would
        job = replace(job, recipe=replace(job.recipe, views=max(1, round(views * epochs / own_epochs))))
    job.feed(job.split, job.stage_reads[0]).store(  # in one pass for all the terms
        job.views_to_store(0, epochs), job.recipe.teaching.cache_gb, job.loader(job.split), "Teacher for the trials"
    )
    gains = {}
    for name, term in terms.items():
        _, scores = _short_run(job, [term], f"Trying {name}")
        taught: Any = job.hardware.on_main(partial(scores.of, "student"))
        gains[name] = paired_difference(taught, alone)
    return {
        "gains": {name: gain.mean for name, gain in gains.items()},
        "dropped": [name for name, gain in gains.items() if gain.low <= 0],
    }


def _short_stage(job: Job, terms: list[Term]) -> Stage:
    stage = with_terms(job, job.recipe.stages[0], [labels_term(job), *terms], job.recipe.teaching.audition)
    return replace(stage, train=replace(stage.train, select=None, patience=None, freeze=()), transforms={})


def _short_run(job: Job, terms: list[Term], title: str) -> tuple[int, Scores]:
    """A new student, trained on the labels and these terms. Returns its steps, and its scores and the teacher's."""
    hardware, stage = job.hardware, _short_stage(job, terms)
    hardware.seed(job.recipe.seed, "student")
    student = job.recipe.student.build(job.model_context()).to(hardware.device)
    silent = replace(job.recipe, stages=[stage], evaluators={}, report=False, trackers=(), calibrate=False)
    trial = job.following(silent if terms else replace(silent, views=None), student=student)
    with (
        tempfile.TemporaryDirectory(prefix="kdforge-") as scratch,
        RunFolder.claim(Path(scratch), hardware, False) as folder,
    ):
        train(trial, folder, title)
    if len(job.withheld):
        learned = np.setdiff1d(np.flatnonzero(job.split.labelled), job.withheld)
        student.refit_head(job.split.unmixed(), np.random.default_rng(0).permutation(learned)[:_MOST_REFITTED])
    scores = Scores(job.task)
    evaluation = Evaluation(trial, job.split.unmixed(), job.withheld) if len(job.withheld) else Evaluation(trial)
    evaluation(observers=[scores])
    return trial.length(stage)[1], scores


def _in_words(dropped: list[str], kept: list[str]) -> str:
    drops = f"drops {', '.join(dropped)}, which gained nothing measurable in short trials"
    keeps = f"keeps {', '.join(kept)}, which gained in short trials"
    return "the run " + ", and ".join([drops] * bool(dropped) + [keeps] * bool(kept))
