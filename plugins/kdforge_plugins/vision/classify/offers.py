"""What `kdforge search` may try on images and clips: `init`'s models and settings, with more students and sizes."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from kdforge import Candidate, CandidateContext
from kdforge_plugins.classify.kinds import LOSSES
from kdforge_plugins.vision.classify import candidates, scarce, template
from kdforge_plugins.vision.classify.survey import Survey
from kdforge_plugins.vision.images.split import ImageSplit

_TASKS = ("classification", "clip_classification", "image_multilabel", "image_regression")
_MOST_STEPS, _MOST_VIEWS = 10_000, 16


def for_images(context: CandidateContext) -> list[Candidate]:
    """Teachers, students and losses for classifying images and clips."""
    if context.task not in _TASKS or not isinstance(context.data.train, ImageSplit):
        return []
    survey = Survey.of(context.data)
    largest = candidates.teachers(survey, on_gpu=True)[:1]  # which a long search has time for, even on a CPU
    teachers = candidates.teachers(survey, context.hardware["device"] == "cuda")
    students = [candidates.student(survey, name, side) for name in candidates.STUDENTS for side in sides(survey)]
    teachers = [*largest, *teachers]
    if survey.is_scarce:  # a guide's pass would take much of a search on a CPU
        guide = scarce.members(survey, context.data).guide if context.hardware["device"] == "cuda" else None
        teachers = [scarce.spreading(teacher, guide) for teacher in teachers]
    return [*teachers, *students, *_methods(survey, context.data)]


def named(role: str, name: str, context: CandidateContext) -> list[Candidate]:
    survey = Survey.of(context.data)
    name = Path(name).absolute().as_posix() if candidates.is_run(name) else name  # it may continue from elsewhere
    if role == "teacher":
        return candidates.teachers(survey, context.hardware["device"] == "cuda", name)
    return candidates.pinned_student(survey, name, sides(survey))


def sides(survey: Survey) -> list[int]:
    return list(range(survey.side(224), 31, -16))


def _methods(survey: Survey, data: Any) -> list[Candidate]:
    epochs = int(np.clip(math.ceil(_MOST_STEPS * survey.batch_size / survey.samples), 20, 200))
    tables = template.settings_for(survey, data, epochs, views=4, optional=False)
    tables["augment"]["views"] = _MOST_VIEWS
    labels, teacher = LOSSES[survey.kind]
    odds = {labels: tables["loss"][labels] | {"weight": 0.5}, teacher: tables["loss"][teacher]}
    return [
        Candidate("method", "features and class odds", tables),
        Candidate("method", "class odds", tables | {"loss": odds}),
    ]
