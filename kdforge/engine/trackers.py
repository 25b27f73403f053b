"""Copies of the log's rows, for the trackers that a recipe names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate import tracking

from kdforge.runtime.errors import UserError, suggest


def check_trackers(names: Sequence[str]) -> None:
    """Accelerate would pass over one that isn't installed."""
    for name in names:
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise UserError(f'no such tracker "{name}". {suggest(name, tracking.LOGGER_TYPE_TO_CLASS)}', "trackers")
        if not tracking.filter_trackers([name], "."):
            raise UserError(f'"{name}" is not installed. Run: pip install {name}', "trackers")


class Trackers:
    def __init__(self, names: Sequence[str], folder: Path) -> None:
        """Each start of a run gives them its whole log, and TensorBoard then hides what earlier starts gave."""
        self._trackers: list[Any] = []
        for name in dict.fromkeys(names):
            kind: Any = tracking.LOGGER_TYPE_TO_CLASS[name]
            if name == "tensorboard":
                self._trackers.append(kind(name, str(folder), purge_step=0))
            else:
                place = [str(folder / name)] if kind.requires_logging_directory else []
                self._trackers.append(kind("kdforge", *place))
            self._trackers[-1].start()

    def log(self, row: dict[str, Any]) -> None:
        # A slash groups curves: the losses, the student's metrics, the teacher's.
        values = {name.replace(".", "/", 1): value for name, value in row.items() if name not in ("step", "final")}
        for tracker in self._trackers:
            tracker.log(values, step=row["step"])

    def close(self) -> None:
        while self._trackers:
            self._trackers.pop().finish()
