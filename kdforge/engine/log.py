"""`metrics.jsonl`, and its copies in trackers."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kdforge.engine.trackers import Trackers

LOG_FILE = "metrics.jsonl"


class MetricsLog:
    """Only the process that `writes` touches the disk."""

    def __init__(self, folder: Path, writes: bool) -> None:
        self.path, self._writes = folder / LOG_FILE, writes
        self._trackers = Trackers((), folder)

    def start(self, size: int, trackers: Sequence[str]) -> None:
        """Drop the rows after the checkpoint's `size`, which the run is about to write again."""
        if not self._writes:
            return
        self.path.touch()
        os.truncate(self.path, self.path.read_bytes().rfind(b"\n", 0, size) + 1)
        self._trackers = Trackers(trackers, self.path.parent)
        for row in read_log(self.path.parent) if trackers else ():
            self._trackers.log(row)

    def write(self, row: dict[str, Any]) -> None:
        if self._writes:
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
            self._trackers.log(row)

    def size(self) -> int:
        return self.path.stat().st_size if self._writes and self.path.exists() else 0

    def close(self) -> None:
        self._trackers.close()


def read_log(folder: Path) -> list[dict[str, Any]]:
    """Its whole rows. A damaged log costs some points of a curve, and no more."""
    rows = []
    with suppress(FileNotFoundError):
        for line in (folder / LOG_FILE).read_bytes().splitlines():
            with suppress(ValueError):
                rows.append(json.loads(line))
    return rows
