"""Adds up the losses between log rows, and finds the first that stopped being finite."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kdforge.runtime.errors import Diverged


class LossMeter:
    """Reports stay on the device until they are needed, so that a step never waits for it."""

    def __init__(self, names: Sequence[str], sums: list[list[float]], precision: str) -> None:
        """`sums` is kept up to date in place: a row for each step since the last log row."""
        self._names, self._rows = names, sums
        wider = ', or train.precision = "fp32" if fp16 overflowed,' * (precision == "fp16")
        self.advice = f"The last good checkpoint is kept. Try a lower train.lr or a train.clip{wider} in a new run."
        self._pending: list[tuple[int, Tensor]] = []

    def add(self, step: int, report: Tensor) -> None:
        self._pending.append((step, report))

    def settle(self) -> None:
        """Fetch the pending reports, and stop the run if one is not finite."""
        if not self._pending:
            return
        reports = torch.stack([report for _, report in self._pending]).cpu()
        if len(faults := (~reports.isfinite()).nonzero()):
            row, term, column = faults[0].tolist()
            what = f"the gradient of loss.{self._names[term]}" if column == 2 else f"loss.{self._names[term]}"
            raise Diverged(f"{what} is not finite at step {self._pending[row][0]}. {self.advice}")
        self._rows += [[*report[:, 0].tolist(), report[:, 1].sum().item()] for report in reports]
        self._pending.clear()

    def means(self) -> dict[str, float]:
        """Each term's unweighted mean, and the weighted total's, since the last call."""
        self.settle()
        means = [sum(column) / len(column) for column in zip(*self._rows, strict=True)]
        self._rows.clear()
        return dict(zip([*(f"loss.{name}" for name in self._names), "loss"], means, strict=True))
