"""What a kind of job means to the commands."""

from typing import ClassVar


class Task:
    """A data set names its task."""

    baseline_loss: ClassVar[str]
    """The loss that trains a model with no teacher."""

    evaluators: ClassVar[tuple[str, ...]] = ()
    """The evaluators of a recipe that names none."""
