"""What the user sees: results on standard output, notes and progress on standard error."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import rich.console
from rich import box, progress
from rich.table import Table

_SECONDS_BETWEEN_LINES = 15


class Meter:
    """The progress of one phase. Set `detail` to show more than the count."""

    def __init__(self, title: str, total: int, done: int, unit: str) -> None:
        self.title, self.total, self.done, self.unit = title, total, done, unit
        self.detail = ""
        self._done_before = done
        self._started = self._last_line = time.monotonic()

    def advance(self, count: int) -> None:
        self.done += count

    def pace(self) -> str:
        elapsed = time.monotonic() - self._started
        speed = (self.done - self._done_before) / max(elapsed, 1e-9)
        if not speed:
            return ""
        clock = f"took {duration(elapsed)}" if self.done >= self.total else f"{duration(self._left(speed))} left"
        return f"{self.done:,}/{self.total:,} {self.unit}, {speed:,.0f}/s, {clock}"

    def _left(self, speed: float) -> float:
        return (self.total - self.done) / speed


class _LineMeter(Meter):
    """A plain line now and then, for logs."""

    console: rich.console.Console

    def advance(self, count: int) -> None:
        super().advance(count)
        now = time.monotonic()
        finished = self.done >= self.total and now - self._started > 1
        if finished or now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self.console.print(f"{self.title}: {self.pace()}  {self.detail}".rstrip())


class _BarMeter(Meter):
    bar: progress.Progress
    task: progress.TaskID

    def advance(self, count: int) -> None:
        super().advance(count)
        self.bar.update(self.task, completed=self.done, status=f"{self.pace()}  {self.detail}")


class Console:
    """Prints users' text as text, never as markup. A quiet console prints nothing."""

    def __init__(self, quiet: bool = False) -> None:
        self._out, self._err = (
            rich.console.Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)
            for stderr in (False, True)
        )
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.fields[status]}", markup=False),
            console=self._err,
            transient=True,
        )

    @property
    def is_terminal(self) -> bool:
        return self._err.is_terminal and not self._err.quiet

    def say(self, text: str) -> None:
        self._out.print(printable(text))

    def note(self, text: str) -> None:
        self._err.print(printable(text))

    def warn(self, text: str) -> None:
        self._err.print(printable(f"warning: {text}"), style="yellow")

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for title in header:
            table.add_column(title, overflow="fold")
        for row in rows:
            table.add_row(*map(printable, row))
        if not self._out.is_terminal:
            self._out.width = 10_000  # a log has no edge to fold at
        self._out.print(table)

    @contextmanager
    def progress(self, title: str, total: int, unit: str = "samples", done: int = 0) -> Iterator[Meter]:
        """Show a phase's speed and time left. Phases may nest."""
        if not self.is_terminal:
            lines = _LineMeter(title, total, done, unit)
            lines.console = self._err
            yield lines
            return
        meter = _BarMeter(title, total, done, unit)
        meter.bar, meter.task = self._bar, self._bar.add_task(title, total=total, completed=done, status="")
        self._bar.start()
        try:
            yield meter
        finally:
            self._bar.remove_task(meter.task)
            if not self._bar.tasks:
                self._bar.stop()
                if meter.done > done:
                    self.note(f"{title}: {meter.pace()}")


class UnrepeatingConsole(Console):
    """For a command that opens the same data several times."""

    def __init__(self, quiet: bool = False) -> None:
        super().__init__(quiet)
        self._said: set[str] = set()

    def note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            super().note(text)

    def warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            super().warn(text)


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, which file names can hold."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def metric_text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4f}"
