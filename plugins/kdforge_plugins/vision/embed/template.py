"""The models and settings that `init` and `search` take for an image encoder."""

import math
import tomllib
from dataclasses import replace
from typing import Any

import numpy as np

from kdforge import Candidate, CandidateContext, Console, Dataset, Facts, Task
from kdforge_plugins.classify.template import line, model_lines
from kdforge_plugins.embed.template import dimensions_lines, loss_lines, vector_file
from kdforge_plugins.loading.hub import config_of
from kdforge_plugins.vision.classify import candidates, offers
from kdforge_plugins.vision.classify.plan import Budget, plan_for
from kdforge_plugins.vision.classify.survey import Survey
from kdforge_plugins.vision.classify.template import COMMENTS, MOST_STORED_MAPS, augment_lines

_MOST_STEPS, _MOST_VIEWS = 10_000, 16


def teacher_named(name: str) -> Candidate:
    """At its own size, since an index that it built was most likely made so."""
    if vectors := vector_file(name):
        return vectors
    teacher = candidates.named("teacher", name)
    is_tower = teacher.table["use"] == "transformers" and hasattr(config_of(teacher.table["model"]), "text_config")
    return teacher.with_options(use="image_text") if is_tower else teacher


def for_images(context: CandidateContext) -> list[Candidate]:
    """A teacher, students and losses for embedding images."""
    if context.task != "image_embedding":
        return []
    survey, teacher = (
        _survey(context.data),
        teacher_named(context.teachers[0] if context.teachers else candidates.CONVNEXT),
    )
    epochs = int(np.clip(math.ceil(_MOST_STEPS * survey.batch_size / survey.samples), 20, 200))
    tables = tomllib.loads("\n".join(_settings_lines(context.data.facts, survey, teacher, epochs, _MOST_VIEWS)))
    tables["evaluator"] = {"neighbours": {}}  # an index would take the teacher a pass more
    sides = offers.sides(survey)
    students = [
        _student(candidates.student(survey, name, side), teacher) for name in candidates.STUDENTS for side in sides
    ]
    return [teacher_named(candidates.CONVNEXT), *students, Candidate("method", "vectors and neighbours", tables)]


def students_named(name: str, context: CandidateContext) -> list[Candidate]:
    teacher = teacher_named(context.teachers[0] if context.teachers else candidates.CONVNEXT)
    return [_student(each, teacher) for each in offers.named("student", name, context)]


def _survey(data: Dataset) -> Survey:
    """The labels are not trained on."""
    return replace(Survey.of(data), counts=np.zeros(0, int))


def _student(student: Candidate, teacher: Candidate) -> Candidate:
    """It is to show what the teacher is shown, so it keeps its weights' own crop."""
    unused = ("crop_pct", "train_size") if teacher.table["use"] == "vectors" else ("crop_pct",)
    return replace(student, table={key: value for key, value in student.table.items() if key not in unused})


def recipe_for(
    task: Task, data: Dataset, data_table: str, hardware: dict[str, Any], console: Console, teacher: str, student: str
) -> str:
    survey, model = _survey(data), teacher_named(teacher or candidates.CONVNEXT)
    budget = Budget.of(survey, hardware)
    side = survey.side(224 if budget.on_gpu else 192)
    usual = [candidates.student(survey, name, side) for name in candidates.STUDENTS]
    students = [
        _student(each, model) for each in (candidates.pinned_student(survey, student, [side]) if student else usual)
    ]
    pinned = {role for role, name in (("teacher", teacher), ("student", student)) if name}
    plan = plan_for(task, data, [model], students, pinned, budget, console)
    time = f", in about {max(1, round(plan.seconds / 60))} min here" if plan.seconds else ""
    console.say(f"The student is {plan.student.name}, for {plan.epochs} epochs{time}.")
    return "\n".join(
        [
            "[data]",
            data_table.strip(),
            *dimensions_lines(data_table),
            "\n[teacher]",
            *model_lines(model.table),
            "\n[student]",
            *model_lines(plan.student.table, COMMENTS),
            "",
            *_settings_lines(data.facts, survey, model, plan.epochs, plan.views),
            "",
        ]
    )


def _settings_lines(facts: Facts, survey: Survey, teacher: Candidate, epochs: int, views: int) -> list[str]:
    is_file = teacher.table["use"] == "vectors"
    has_maps = teacher.table["use"] == "timm" and min(views, 4) * survey.samples <= MOST_STORED_MAPS
    unchanged = [
        "[augment]",
        "views = 1",
        *line('crop = "none"', "the file's vectors are of the images as they are"),
        "flip = false",
    ]
    return [
        *(unchanged if is_file else augment_lines(survey, views)),
        f"\n[train]\nepochs = {epochs}\nbatch_size = {survey.batch_size}\nlr = 1e-3",
        f"eval_every = {max(1, epochs // 4)}",
        "",
        *loss_lines(facts, ["stage4"] * has_maps),
    ]
