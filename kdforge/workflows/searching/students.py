"""Finds the largest variant of each student whose exported file meets the budget, before any of them trains."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic

import torch

from kdforge.api.candidates import Candidate
from kdforge.artifacts.export.exporting import Exporter
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.workflows.screening import Screen
from kdforge.workflows.searching.request import Request

MOST_ENTRANTS = 6
_SECOND_CHANCES, _BUSY = 2, 2.0  # threads that share a core for a second or two take twice as long
_STAIRS = 1.15  # latency rises in steps, so a variant a little over the straight line may still fit


@dataclass(frozen=True)
class Timed:
    """A student's file. `speed` is of training, in samples a second, and 0 for one that is over the budget."""

    student: Candidate
    int8: bool
    latency_ms: float
    size: int
    export_seconds: float
    speed: float

    @property
    def title(self) -> str:
        return self.student.title + ", int8" * self.int8

    @property
    def figures(self) -> str:
        return figures(self.latency_ms, self.size)


def figures(latency_ms: float, size: int) -> str:
    return f"{latency_ms:.2f} ms and {size / 1e6:,.{1 if size > 1e6 else 3}f} MB"


@dataclass
class StudentTiming:
    """`timed` gathers every file that was measured, and `skipped` why a student has none."""

    request: Request
    screen: Screen
    exporter: Exporter
    console: Console
    timed: list[Timed] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def entrants(self, students: list[Candidate], has_time: Callable[[], bool]) -> list[Timed]:
        """In order of promise: each student's largest fit, and then smaller ones, which get more epochs in the time."""
        ladders: dict[str, list[Candidate]] = {}
        for student in sorted(students, key=lambda each: -each.work):
            ladders.setdefault(student.name, []).append(student)
        fits: list[Timed] = []
        for name in dict.fromkeys(each.name for each in students):
            if fits and not has_time():
                self._skip(name, "no time to try it")
            else:
                fits += self._fits(ladders[name])
        if not fits:
            raise self._refusal()
        for fit in fits[: max(MOST_ENTRANTS - len(fits), 0)]:
            smaller = [each for each in ladders[fit.student.name] if 0 < each.work <= fit.student.work / 2]
            if has_time() and (other := self._largest_fit(smaller, fit.int8)):
                fits.append(other)
        return fits

    def _fits(self, ladder: list[Candidate]) -> Iterator[Timed]:
        """int8 can only lose accuracy, so it enters only where it lets a larger variant in."""
        if fit := self._largest_fit(ladder, int8=False):
            yield fit
        larger = [each for each in ladder if not fit or each.work > fit.student.work]
        if self.request.int8 and ladder[0].name not in self.skipped and (fit := self._largest_fit(larger, int8=True)):
            yield fit

    def _largest_fit(self, ladder: list[Candidate], int8: bool) -> Timed | None:
        """Down from the largest, past those that the last measurement rules out."""
        last = None
        while ladder:
            try:
                timed = self._timed(ladder[0], int8)
            except UserError as fault:  # of this variant, or where the key is `model`, of them all
                name, is_missing = ladder[0].name, any(key.endswith("model") for key, _ in fault.problems)
                ladder = [] if is_missing else ladder[1:]
                if not ladder and all(each.student.name != name for each in self.timed):
                    self._skip(name, " ".join(message for _, message in fault.problems))
                continue
            if timed.speed:
                return timed
            slowness, bulk = self.request.excess(timed.latency_ms, timed.size)
            if bulk > 1 and last and timed.size > 0.99 * last.size:  # its variants don't differ in size
                break
            smaller = [each for each in ladder if each.work < timed.student.work]
            likely = [each for each in smaller if each.work <= _STAIRS * timed.student.work / max(slowness, bulk)]
            ladder, last = likely or [each for each in smaller if each.work][-1:], timed
        return None

    def _timed(self, candidate: Candidate, int8: bool) -> Timed:
        started, student = monotonic(), self.screen.build(candidate)
        with torch.no_grad():  # an exporter drops or merges weights that are still all zeros or ones
            for parameter in student.parameters():
                parameter += 1e-3 * torch.randn_like(parameter)
        exported, size = self.exporter.tried(student, self.request.export(int8))
        latency, seconds = self.exporter.latency(exported), monotonic() - started
        for _ in range(_SECOND_CHANCES):
            if 1 < self.request.excess(latency, size)[0] < _BUSY:
                latency = min(latency, self.exporter.latency(exported))
        fits = max(self.request.excess(latency, size)) <= 1
        timed = Timed(candidate, int8, latency, size, seconds, self.screen.student_speed(student) if fits else 0)
        self.console.note(f"{timed.title}: {timed.figures}" + ", over the budget" * (not fits))
        self.timed.append(timed)
        return timed

    def _skip(self, name: str, why: str) -> None:
        self.skipped[name] = why
        self.console.warn(f"skipping the student {name}: {why}")

    def _refusal(self) -> UserError:
        if not self.timed:
            return UserError(
                "no student could be loaded." + "".join(map("\n  {0[0]}: {0[1]}".format, self.skipped.items()))
            )
        nearest = min(self.timed, key=lambda each: max(self.request.excess(each.latency_ms, each.size)))
        advice = "" if self.request.int8 else " Raise the budget, or try --int8."
        return UserError(f"no student meets the budget. The nearest is {nearest.title}, at {nearest.figures}.{advice}")
