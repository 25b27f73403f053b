"""The trials that no quicker one beats, and the chart of them all."""

from typing import Any

from kdforge.api.panel import Picture
from kdforge.api.task import Task
from kdforge.artifacts.report.charts import ALONE, STUDENT, TEACHER, chart
from kdforge.workflows.searching.race import Trial
from kdforge.workflows.searching.students import Timed


def frontier(trials: list[Trial]) -> list[Trial]:
    """Of the first round, in which every student had the same time. The quickest comes first."""
    first = sorted(
        (each for each in trials if each.round == 1), key=lambda each: (each.entrant.latency_ms, -each.score)
    )
    return [each for number, each in enumerate(first) if all(each.score > other.score for other in first[:number])]


def frontier_chart(
    task: Task, trials: list[Trial], entrants: list[Timed], winner: Trial, limit_ms: float | None
) -> Picture:
    def points(some: list[Trial]) -> tuple[list[float], list[float]]:
        return [each.entrant.latency_ms for each in some], [each.score * task.score_scale for each in some]

    first = [each for each in trials if each.round == 1]

    def draw(area: Any) -> None:
        area.step(*points(frontier(trials)), where="post", color=STUDENT, linewidth=1, label="frontier")
        for label, marker, colour, some in (
            ("first round", "o", STUDENT, [each for each in first if each.is_taught]),
            ("later rounds", "^", STUDENT, [each for each in trials if each.is_taught and each.round > 1]),
            ("labels alone", "s", ALONE, [each for each in trials if not each.is_taught]),
        ):
            if some:
                area.plot(*points(some), marker, color=colour, markersize=5, label=label)
        area.plot(*points([winner]), "o", color=TEACHER, fillstyle="none", markersize=12, label="chosen")
        for trial, point in zip(first, zip(*points(first), strict=True), strict=True):
            number = str(entrants.index(trial.entrant) + 1)
            area.annotate(number, point, (-8, 0), textcoords="offset points", fontsize=7, ha="right", va="center")
        if limit_ms:
            area.axvline(limit_ms, color=ALONE, linestyle=":", linewidth=1, label="budget")
        area.margins(0.1)
        area.set(
            xlabel="latency (ms)", ylabel=f"{task.score_in_training or task.score} on withheld samples", xlim=(0, None)
        )
        area.legend(fontsize=7.5, frameon=False)

    return chart("A mark for each short run, with its student's number beside the first", draw, scale=1.9)
