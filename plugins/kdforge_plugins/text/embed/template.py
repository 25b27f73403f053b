"""The models and settings that `init` and `search` take for a sentence encoder."""

import math
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kdforge import Candidate, CandidateContext, Console, Dataset, Facts, Screen, Task, UserError
from kdforge_plugins.classify.template import line, model_lines
from kdforge_plugins.embed.template import dimensions_lines, loss_lines, vector_file
from kdforge_plugins.loading.hub import config_of
from kdforge_plugins.text.embed.skipping import POST_NORM_FAMILIES
from kdforge_plugins.vision.classify.candidates import is_run

TEACHER = "sentence-transformers/all-MiniLM-L12-v2"
STATIC = "static"
_SMALL = "sentence-transformers/all-MiniLM-L6-v2"  # for a teacher that has no layers to lend
_BATCH, _RATE, _STATIC_BATCH, _STATIC_RATE = 128, 4e-4, 512, 3e-3
_MOST_STEPS, _MOST_VIEWS = 5000, 8
_SECONDS, _TEACHER_SECONDS = 1350, 600  # for both models' passes, which run slower than timed, and the teacher's


def named(role: Literal["teacher", "student"], name: str, use: str = "sentence_transformers") -> Candidate:
    if role == "teacher" and (vectors := vector_file(name)):
        return vectors
    if is_run(name):
        return Candidate(role, name, {"use": "run", "path": Path(name).absolute().as_posix()})
    is_local = Path(name).is_dir()
    table = {"use": use, "model": Path(name).resolve().as_posix() if is_local else name}
    return Candidate(role, name, table, hub="" if is_local else name)


def students_of(name: str) -> list[Candidate]:
    """The model with each number of its layers, from all down to one: its last ones, where it can begin there."""
    whole = named("student", name)
    try:
        config = config_of(whole.table["model"])
        depth = config.num_hidden_layers
    except KeyError, AttributeError, UserError:  # it has no transformer at its top
        return [whole]

    def with_layers(count: int) -> Candidate:
        first = depth - count if config.model_type in POST_NORM_FAMILIES else 0
        layers = {"layers": list(range(first + 1, first + count + 1))} if count < depth else {}
        return replace(whole.with_options(**layers), variant=f"{count} layer{'s' * (count > 1)}", work=count)

    return list(map(with_layers, range(depth, 0, -1)))


def static_of(name: str) -> Candidate:
    return replace(named("student", name, STATIC), name=STATIC)


def for_texts(context: CandidateContext) -> list[Candidate]:
    """A teacher, students and losses for embedding English texts."""
    if context.task != "text_embedding":
        return []
    lender = _lender(context.teachers[0] if context.teachers else TEACHER)
    is_file = bool(context.teachers and vector_file(context.teachers[0]))
    tables = tomllib.loads(
        "\n".join(_settings_lines(context.data.facts, _most_epochs(context.data), 0 if is_file else _MOST_VIEWS, False))
    )
    tables["train"] |= {"lr": _STATIC_RATE, "backbone_lr": _RATE}  # only a static table counts as a head
    tables["evaluator"] = {"neighbours": {}}  # an index would take each trial a pass more
    shorter = students_of(lender)
    return [
        named("teacher", TEACHER),
        *shorter[len(shorter) // 2 :],
        static_of(lender),
        Candidate("method", "vectors and neighbours", tables),
    ]


def _lender(teacher: str) -> str:
    """The model that students are made from."""
    return named("teacher", teacher).table.get("model", _SMALL)


def _most_epochs(data: Dataset) -> int:
    return int(np.clip(math.ceil(_MOST_STEPS * _BATCH / len(data.train)), 2, 40))


def recipe_for(
    task: Task, data: Dataset, data_table: str, hardware: dict[str, Any], console: Console, teacher: str, student: str
) -> str:
    """Unless it is named, the student is a quarter of the teacher's layers."""
    model, lender = named("teacher", teacher), _lender(teacher)
    if student:
        small = static_of(lender) if student == STATIC else named("student", student)
    else:
        ladder = students_of(lender)
        small = ladder[-max(len(ladder) // 4, min(len(ladder), 3))]
    with Screen.open(task, data, [model, small], hardware["precision"], console) as screen:
        screen.aim_at(model)
        teacher_speed, student_speed = (
            screen.teacher_speed(screen.build(model)),
            screen.student_speed(screen.build(small)),
        )
    samples, is_unhurried = len(data.train), hardware["device"] == "cuda"
    epochs, views = _most_epochs(data), _MOST_VIEWS
    if not is_unhurried:
        views = int(np.clip(round(_TEACHER_SECONDS * teacher_speed / samples), 1, views))
        epochs = int(np.clip((_SECONDS / samples - views / teacher_speed) * student_speed, 1, epochs))
    views = 0 if vector_file(teacher) else min(views, epochs)
    minutes = max(1, round((views / teacher_speed + epochs / student_speed) * samples / 60))
    console.say(
        f"The student is {small.title}, for {epochs} epochs on {max(views, 1)} views, in about {minutes} min here."
    )
    return "\n".join(
        [
            "[data]",
            data_table.strip(),
            *line(
                '# val_path = "pairs.csv"', "pairs with scores, to measure Spearman's on", "val_path" not in data_table
            ),
            *dimensions_lines(data_table),
            "\n[teacher]",
            *model_lines(model.table),
            "\n[student]",
            *model_lines(small.table),
            "",
            *_settings_lines(data.facts, epochs, views, small.name == STATIC),
            "",
        ]
    )


def _settings_lines(facts: Facts, epochs: int, views: int, is_static: bool) -> list[str]:
    """With no `views`, the teacher can't be shown new texts."""
    return [
        "[augment]",
        *line(f"views = {max(views, 1)}", "the first is the texts themselves; the teacher runs once a view"),
        *line("splice = 0.5", "chance of ending a text with another's end", views),
        *line("span = 0.5", "chance of keeping only a run of its words", views),
        f"\n[train]\nepochs = {epochs}\nbatch_size = {_STATIC_BATCH if is_static else _BATCH}",
        f"lr = {_STATIC_RATE if is_static else _RATE}\nweight_decay = 0\neval_every = {math.ceil(epochs / 2)}",
        "",
        *loss_lines(facts),
    ]
