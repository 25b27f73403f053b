"""What every step of a search works with, and the recipes that it makes of the candidates."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from kdforge.api.candidates import Candidate
from kdforge.api.data import Dataset
from kdforge.api.models import Student
from kdforge.api.task import Task
from kdforge.artifacts.export.exporting import CALIBRATION_BATCHES, Exporter
from kdforge.artifacts.student import load_student
from kdforge.data.loader import Loaders
from kdforge.data.unseen import set_aside
from kdforge.engine.dry_run import dry_run
from kdforge.engine.evaluation import Evaluation
from kdforge.engine.parts import Parts
from kdforge.engine.scores import Scores
from kdforge.recipe.load import load_recipe
from kdforge.recipe.schema import Recipe, Table
from kdforge.runtime.console import Console, duration
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import cache_folder
from kdforge.runtime.hardware import Hardware
from kdforge.teacher.outputs import FrozenTeacher
from kdforge.workflows.baseline import is_untrained
from kdforge.workflows.searching.journal import Journal
from kdforge.workflows.searching.request import Request

_TUNING_SHARE, _MOST_WITHHELD, _MOST_REFITTED = 0.2, 1000, 2000
_QUIET = Console(quiet=True)


@dataclass
class Setting:
    """`tables` are the user's keys for every recipe, and `recipe` is what they make with no models."""

    request: Request
    tables: Table
    recipe: Recipe
    task: Task
    data: Dataset
    hardware: Hardware
    journal: Journal
    console: Console
    teacher: FrozenTeacher | None = None
    """Set for a task whose scores read it."""

    @cached_property
    def tuning_share(self) -> float:
        return min(_TUNING_SHARE, _MOST_WITHHELD / (int(self.data.train.labelled.sum()) or len(self.data.train)))

    @cached_property
    def tuning(self) -> Dataset:
        """The data that choices are made on. Its `val` is the trials', and it has none of the real validation set."""
        data = copy.copy(self.data)
        set_aside(data, self.tuning_share, _MOST_REFITTED, _QUIET)
        return data

    @cached_property
    def exporter(self) -> Exporter:
        return Exporter(self.recipe.task.use, self.task, self.tuning, self.data.train, _QUIET, self.recipe.plugins)

    @property
    def trials_score(self) -> str:
        return self.task.score_in_training or self.task.score

    def announce(self, title: str) -> None:
        self.console.note(f"== {title} ({duration(max(self.journal.left, 0))} left)")

    def settings_of(self, method: Candidate) -> Table:
        """Its tables, with the user's keys."""
        tables = copy.deepcopy(method.table)
        for key, value in self.tables.items():
            tables[key] = tables.get(key, {}) | value if isinstance(value, dict) else value
        return tables

    def tables_of(self, student: Candidate, method: Candidate, teacher: Candidate | None) -> Table:
        """With no teacher, the method's settings with the baseline's loss, as `compare` would train it."""
        tables = self.settings_of(method) | {"student": student.table}
        if teacher:
            return tables | {"teacher": teacher.table}
        tables["loss"] = {self.task.baseline_loss: self.task.baseline_options()}
        if is_untrained(self.task, self.data.train):
            return tables | {"train": tables.get("train", {}) | {"epochs": 0}}
        augment = replace(load_recipe(tables), views=None).to_table()["augment"]
        return tables | {"augment": self.task.baseline_augmentations(augment)[0]}

    def scores_of(self, run: Path, int8: bool, data: Dataset) -> np.ndarray:
        """Of a short run's student on `data.val`. So few steps leave its last layer behind, so that is fitted anew."""
        student, train = load_student(run, _QUIET)[0].to(self.hardware.device), self.tuning.train
        student.refit_head(train.unmixed(), np.flatnonzero(train.labelled))
        if int8:
            student = self.exporter.tried(student, self.request.export(int8), CALIBRATION_BATCHES // 4)[0]
        return self.scores(student, data)

    def scores(self, student: Student, data: Dataset) -> np.ndarray:
        hardware, scores = self.hardware, Scores(self.task)
        teacher = self.teacher or FrozenTeacher(hardware, cache_folder())
        parts = Parts(self.task, data, student, teacher, hardware, Loaders(hardware), _QUIET)
        plan = dry_run(replace(self.recipe, stages=[], evaluators={}), parts, data.val)
        Evaluation(parts, plan)(final=True, observers=[scores])
        if (each := scores.of("student")) is None:
            raise UserError(f'the task "{self.recipe.task.use}" gives this student no score to choose by.')
        return each


def lasting(tables: Table, steps: int, epochs: int, views: int) -> Table:
    """The recipe for this many steps, with no evaluation before its end. `epochs` must allow for them."""
    if tables.get("train", {}).get("epochs") == 0:
        return tables
    train = tables.get("train", {}) | {"epochs": epochs, "max_steps": steps, "eval_every": epochs}
    return tables | {"train": train, "augment": tables.get("augment", {}) | ({"views": views} if views else {})}
