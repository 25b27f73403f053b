"""A short run of the student alone, which shows whether the teacher is ahead before a student trains on it."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from kdforge.comparison.baseline import stage_alone
from kdforge.measure.scores import Scores, shown
from kdforge.run_folder.folder import RunFolder
from kdforge.training.evaluation import Evaluation
from kdforge.training.job import Job
from kdforge.training.loop import train


def audition(job: Job) -> dict[str, Any]:
    """Both scores, and the finding in words. Empty if it isn't asked for, or there are no labels to do it with."""
    recipe, hardware = job.recipe, job.hardware
    if not (recipe.teacher and recipe.teaching.audition and job.split.labelled.sum() >= max(2, hardware.world)):
        return {}
    stage = stage_alone(job, recipe.stages[0], recipe.teaching.audition)
    stage = replace(stage, train=replace(stage.train, select=None, freeze=()), transforms={})
    hardware.seed(recipe.seed, "student")
    student = recipe.student.build(job.model_context()).to(hardware.device)
    with (
        tempfile.TemporaryDirectory(prefix="kdforge-") as scratch,
        RunFolder.claim(Path(scratch), hardware, False) as folder,
    ):
        train(job.supervising(student, job.split, replace(recipe, stages=[stage])), folder, "The student alone")
    scores = Scores(job.task)
    Evaluation(replace(job, student=student))(observers=[scores])
    alone, teacher = hardware.on_main(lambda: (scores.mean("student"), scores.mean("teacher")))
    if alone is None or teacher is None:
        return {}
    figures = f"{shown(job.task, teacher)} against {shown(job.task, alone)} after {stage.train.max_steps:,} steps"
    if teacher > alone:
        finding = f"The teacher is ahead of a short run of the student alone ({figures})."
        job.console.note(finding)
    else:
        advice = job.task.weak_teacher_advice(recipe.teacher.to_table())
        finding = f"The teacher is no better than the student alone ({figures}): {advice}."
        job.console.warn(finding)
    return {"steps": stage.train.max_steps, "student": alone, "teacher": teacher, "finding": finding}
