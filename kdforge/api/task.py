"""What a kind of job means to the commands."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from kdforge.api.candidates import Candidate, CandidateContext, Role
from kdforge.api.data import Dataset, Split
from kdforge.api.evaluator import Evaluator, Observer
from kdforge.api.models import ModelContext, Student
from kdforge.api.outputs import Outputs, Targets
from kdforge.api.panel import Panel, Reporter
from kdforge.api.teacher import Adaptation, Teacher
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError


@dataclass(frozen=True)
class DefaultsContext:
    """`models` has a name or a module for each role that needs a table. A module is offered as `given(role)`."""

    data: Dataset
    hardware: dict[str, Any]
    epochs: int
    models: Mapping[Role, str | nn.Module]
    console: Console


class Calibration(Evaluator):
    """`compute` fits, and reports the fit among its metrics."""

    @abstractmethod
    def apply(self, metrics: dict[str, float]) -> None:
        """Change the student by the fit. Called in every process."""


class Fitting(Observer):
    """Watches the trained student on withheld training samples."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What it found, such as thresholds. They join the data set's facts, and are saved with the student."""


class Scorer(Observer):
    """For scores that depend on all the samples at once, or on the teacher's outputs."""

    @abstractmethod
    def of(self, role: str) -> np.ndarray | None:
        """What `Task.scores` would have given for the "student" or the "teacher", without the samples that are NaN."""


class Task:
    """A data set names its task. A subclass whose `__init__` takes an argument is given that data set's `facts`."""

    baseline_loss: ClassVar[str]
    """The loss that trains a model with no teacher."""

    evaluators: ClassVar[tuple[str, ...]] = ()
    """The evaluators of a recipe that names none."""

    imitates: ClassVar[bool] = False
    """The student is to stand in for the teacher, so `compare` and `search` need no labels.

    Its `scorer` is then shown the teacher too, and with no labels the baseline is the student before any training.
    """

    named_by: ClassVar[str] = "path"
    """The column of a prediction that says which sample it is."""

    predicts_from: ClassVar[tuple[str, ...]] = ()
    """The student's outputs that `predictions` reads."""

    predicts_at_once: ClassVar[int | None] = None
    """The most samples in a batch of `predict`: 1 if they differ in shape."""

    timed_batch: ClassVar[int | None] = None
    """The samples that `init` and `search` time a model on, where a few would run much slower than a real batch."""

    files_folder: ClassVar[str] = ""
    """If set, `kdforge predict` has `write` put predictions in a folder, by default of this name."""

    free_axes: ClassVar[Mapping[int, str]] = {0: "batch"}
    """The axes of `exported_inputs` that take any size, and their names."""

    int8_operators: ClassVar[Sequence[str]] = ()
    """The ONNX operators that an int8 export quantises. Empty: all that can be."""

    score: str = "score"
    """The name of what `aggregate` gives. Higher is better. One of `evaluators` gives it as "student.NAME"."""

    score_in_training: str = ""
    """Its name on withheld training samples, where they can't be scored as the validation samples are."""

    score_scale: ClassVar[float] = 1.0
    score_unit: ClassVar[str] = ""
    """A score is shown multiplied by the scale, and a difference of scores with the unit."""

    def scores(self, outputs: Outputs, targets: Targets) -> Tensor | None:
        """How well a model did on each sample: NaN where that can't be told, and None if the model can't be scored.

        With an `aggregate` of your own, a sample may have a row of numbers, or a jagged list of such rows.
        """
        return None

    def scorer(self) -> Scorer | None:
        """A new one, which takes the place of `scores`."""
        return None

    def aggregate(self, scores: np.ndarray) -> float:
        """The score of some samples, from their `scores`. Jagged ones come padded with NaN.

        Override it for a score that is no mean, such as mIoU. Intervals then come from a paired bootstrap.
        """
        return float(scores.mean())

    def baseline_options(self) -> dict[str, Any]:
        """The options that `baseline_loss` gets in a fair baseline."""
        return {}

    def baseline_augmentations(self, augment: dict[str, Any]) -> list[dict[str, Any]]:
        """The `[augment]` tables that a baseline chooses from, given the recipe's. The likeliest best comes first."""
        return [augment]

    def weak_teacher_advice(self, teacher: dict[str, Any]) -> str:
        """What to try when the teacher of this table is no better than the student alone."""
        return "try a stronger teacher"

    def reporters(self, data: Dataset) -> list[Reporter]:
        """The sources of the report's own panels for this kind of job."""
        return []

    def teacher_for(self, teacher: Teacher, context: ModelContext) -> Teacher:
        """The teacher that a run takes, from the one that its recipe names."""
        return teacher

    def start(self, student: Student, teacher: Teacher | None, adaptation: Adaptation) -> None:
        """Set a new student's weights from the data or the fitted teacher. Called in every process, before any step."""

    def review_teacher(self, teacher: Teacher, adaptation: Adaptation) -> list[Panel]:
        """The report's panels about the fitted teacher. It may add to the data's `findings`."""
        return []

    def unscored_verdict(self, metrics: Mapping[str, float]) -> str:
        """A sentence on what the metrics tell where the validation samples give no score."""
        return ""

    def suggestions(self, teacher: Teacher, adaptation: Adaptation, count: int) -> list[dict[str, Any]]:
        """The rows of `kdforge suggest`'s table: `count` samples to label, and any labels to look at again."""
        raise UserError("this task doesn't support `suggest`.")

    def fitting(self) -> Fitting | None:
        """If there is one, a tenth of the labelled training samples are withheld for it."""
        return None

    def calibration(self, student: Student, data: Dataset) -> Calibration:
        """Raises `UserError` if this student can't be calibrated on this data."""
        raise UserError("this task has no confidence to calibrate.")

    def exported_inputs(self, spec: Any, inputs: Any) -> dict[str, Tensor]:
        """A batch in this `input_form`, as the named tensors that an exported file takes."""
        raise UserError("this task doesn't support `export`.")

    def input_form(self, preprocessing: dict[str, Any]) -> Any:
        """A student's `input_form`, from the plain values that an exported file holds of it."""
        raise NotImplementedError

    def largest_sizes(self, spec: Any) -> Mapping[int, int]:
        """For formats that plan their memory ahead: the most that each of the `free_axes` but the batch need take."""
        return {}

    def raw_form(self, spec: Any) -> Any:
        """For `export --raw`: an `input_form` in which a split gives its samples unprepared, as batches of one."""
        raise UserError("this task's samples can't be prepared inside a file.", "raw")

    def preparation(self, spec: Any) -> tuple[nn.Module, Mapping[int, str]]:
        """A module from the one tensor of the `raw_form` to that of this `input_form`, and its input's free axes."""
        raise NotImplementedError

    def defaults(self, context: DefaultsContext) -> dict[str, Any]:
        """The tables that `distill` starts from: those of `template`, for these models, with nothing measured."""
        raise UserError("this task has no defaults for `distill`. Write a recipe, and call `kdforge.run`.")

    def template(self, data: Dataset, data_table: str, hardware: dict[str, Any], console: Console) -> str:
        """The recipe that `init` writes. `data_table` is the text that goes under `[data]`.

        To take `--teacher` and `--student`, add keyword-only parameters of those names.
        """
        raise UserError("this task has no template for `init`. Write its recipe by hand.")

    def candidates_named(self, role: Role, name: str, context: CandidateContext) -> list[Candidate]:
        """The variants of a model that a search was given by `--teacher` or `--student`, and that no plugin lists."""
        raise UserError(f'no plugin offers a {role} named "{name}" for this task.')

    def screening_rows(self, split: Split, most: int) -> np.ndarray:
        """The training rows to score teachers on before any run. With none, the first teacher that loads is taken."""
        return np.zeros(0, int)

    def screened_outputs(self, teacher: Teacher) -> Sequence[str]:
        """What `screening_score` needs of the teacher's models."""
        return self.predicts_from

    def screening_score(self, teacher: Teacher, outputs: Outputs, targets: Targets) -> float | None:
        """From 0 to 1, how good the teacher promises to be. It has not been fitted."""
        return None

    def from_arguments(self, arguments: Sequence[str]) -> Sequence[Any]:
        """The items for `to_predict` that the command line's words stand for."""
        return arguments

    def read_column(self, name: str) -> None:
        """From now on, `samples_in` takes a table's samples from this column."""
        raise UserError("this student's samples don't come from tables.", "column")

    def samples_in(self, items: Any) -> Iterable[Any]:
        """What `predict` was given, one or many, as items for `to_predict`.

        Override it to yield samples one at a time, and `to_predict` then gets only a few hundred at once.
        """
        return items if isinstance(items, Iterable) and not isinstance(items, str | os.PathLike) else [items]

    def to_predict(self, items: Sequence[Any]) -> tuple[list[str], Split]:
        """The samples that `predict` was given, and a name for each."""
        raise UserError("this task doesn't support `predict`.")

    def predictions(self, names: Sequence[str], outputs: Outputs, classes: list[str]) -> Iterable[dict[str, Any]]:
        """A row for each sample of a batch. To take `top_k` or `probabilities`, add keyword-only parameters."""
        raise NotImplementedError

    def shortened(self, embeddings: Tensor, dimensions: int) -> Tensor:
        """For `embed --dimensions`."""
        raise UserError("this student was not trained for nested sizes.", "dimensions")

    def example_item(self) -> str:
        """For the model card: Python for something that `predict` takes. It may use `torch`."""
        return ""

    def write(self, row: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Save a row's prediction as a new file in `folder`. Returns the row to show."""
        raise NotImplementedError
