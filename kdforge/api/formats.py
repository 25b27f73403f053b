"""What a format of exported files gives the core."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from kdforge.api.models import Student

Inputs = Mapping[str, Tensor]
Run = Callable[[Inputs], Sequence[Tensor]]


@dataclass(frozen=True)
class Graph:
    """What is to be written: a module on the CPU that takes the values of `example`, and gives a tuple of `outputs`.

    free_axes: those of the inputs that take any size, by name. largest: for some, the most that a file need take.
    about: JSON values that the file must carry, since it is known by nothing else. is_raw: it begins by preparing its
    inputs, which is not to be quantised.
    """

    module: nn.Module
    example: Inputs
    free_axes: Mapping[int, str]
    largest: Mapping[int, int]
    outputs: Sequence[str]
    about: dict[str, Any]
    is_raw: bool = False


class Format(ABC):
    """Made anew for each export. The core opens every file that it writes, and checks it against the student."""

    suffix: ClassVar[str]
    """With its dot."""

    takes_batches: ClassVar[bool] = True
    """If not, its files are run on one sample at a time."""

    has_int8: ClassVar[bool] = False
    """Whether it gives `quantise`."""

    runs_code: ClassVar[bool] = False
    """Whether opening a file can run code in it. Only a file that was just written is opened then."""

    def check(self, student: Student) -> None:  # noqa: B027
        """Raise `UserError` now for what would fail later, such as a missing library."""

    @abstractmethod
    def write(self, graph: Graph, path: Path) -> None: ...

    def quantise(
        self, graph: Graph, source: Path, target: Path, batches: Iterable[Inputs], operators: Sequence[str]
    ) -> None:
        """Write the file that `write` just made in int8, with ranges from `batches`. `operators` are the task's."""
        raise NotImplementedError

    @abstractmethod
    def open(self, path: Path, threads: int | None) -> tuple[Run, dict[str, Any]]:
        """A function that runs the file, and its `about`, which is empty if it has none."""
