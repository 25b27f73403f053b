"""What a kind of job means to the commands."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from kdforge.console import Console
from kdforge.errors import UserError
from kdforge.parts.data import Dataset, Split
from kdforge.parts.outputs import Outputs


class Task:
    """A data set names its task."""

    baseline_loss: ClassVar[str]
    """The loss that trains a model with no teacher."""

    evaluators: ClassVar[tuple[str, ...]] = ()
    """The evaluators of a recipe that names none."""

    predicts_from: ClassVar[tuple[str, ...]] = ()
    """The student's outputs that `predictions` reads."""

    def template(self, data: Dataset, data_table: str, hardware: dict[str, Any], console: Console) -> str:
        """The recipe that `init` writes. `data_table` is the text that goes under `[data]`."""
        raise UserError("this task has no template for `init`. Write its recipe by hand.")

    def to_predict(self, items: Sequence[Any]) -> tuple[list[str], Split]:
        """The samples that `predict` was given, and a name for each."""
        raise UserError("this task doesn't support `predict`.")

    def predictions(self, names: Sequence[str], outputs: Outputs, classes: list[str]) -> Iterable[dict[str, Any]]:
        """A row for each sample of a batch."""
        raise NotImplementedError
