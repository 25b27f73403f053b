"""From the scores of finished runs to a table and one sentence."""

import statistics
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from kdforge.api.panel import Reporter
from kdforge.api.task import Task
from kdforge.engine.scores import Difference, interval, paired_difference, shown
from kdforge.runtime.console import duration

Tried = dict[str, float | None]
"""The first seed's score for each setting, or None where training diverged."""


@dataclass(frozen=True)
class Trial:
    """One finished run, scored sample by sample. `teacher` is None for one that gives nothing to score."""

    folder: Path
    record: dict[str, Any]
    metrics: dict[str, float]
    student: np.ndarray
    teacher: np.ndarray | None
    reporters: list[Reporter]


@dataclass(frozen=True, eq=False)
class Baseline:
    """The student alone, unless it `is_recipe`."""

    name: str
    setting: str
    tried: Tried
    trials: list[Trial]
    is_recipe: bool = False


@dataclass(frozen=True)
class Entry:
    """A recipe's runs, a seed each. `advice` is for a teacher with no lead. A recipe that was tuned has a `setting`."""

    name: str
    task: Task
    trials: list[Trial]
    baseline: Baseline
    teacher_seconds: float
    advice: str
    setting: str = ""
    tried: Tried = field(default_factory=dict)

    @cached_property
    def gain(self) -> Difference:
        seeds = min(len(self.trials), len(self.baseline.trials))
        return paired_difference(self.task, _scores_of(self.trials[:seeds]), _scores_of(self.baseline.trials[:seeds]))

    @cached_property
    def lead(self) -> Difference | None:
        teacher = self.trials[0].teacher
        return None if teacher is None else paired_difference(self.task, [teacher], _scores_of(self.baseline.trials))


@dataclass(frozen=True)
class Row:
    """`difference` is from the baseline. `lead_closed` is a share, and None unless the teacher is measurably ahead."""

    name: str
    role: str
    scores: list[float]
    cost: dict[str, float]
    seconds: float
    difference: Difference | None = None
    lead_closed: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def to_record(self) -> dict[str, Any]:
        spread = statistics.stdev(self.scores) if len(self.scores) > 1 else None
        return asdict(self) | {"mean": statistics.mean(self.scores) if self.scores else None, "spread": spread}


def rows_of(entries: list[Entry]) -> list[Row]:
    """Each baseline, with its recipes' teachers above it and its recipes below."""
    rows, task = [], entries[0].task
    for baseline in dict.fromkeys(entry.baseline for entry in entries):
        own = [entry for entry in entries if entry.baseline is baseline]
        teachers: dict[tuple[str, Difference | None], list[Entry]] = {}
        for entry in own:
            if model := entry.trials[0].record["models"].get("teacher"):
                teachers.setdefault((model, entry.lead), []).append(entry)
        for users in teachers.values():
            first = users[0].trials[0]
            name = "teacher" if len(teachers) == 1 else f"teacher of {', '.join(entry.name for entry in users)}"
            scores = [] if first.teacher is None else [float(task.aggregate(first.teacher))]
            seconds = sum(entry.teacher_seconds for entry in users)
            rows.append(Row(name, "teacher", scores, first.record["costs"]["teacher"], seconds, users[0].lead))
        rows.append(_student_row(task, baseline.name, "baseline", baseline.trials))
        for entry in own:
            gain, lead = entry.gain, entry.lead
            closed = gain.mean / lead.mean if lead and lead.low > 0 else None
            rows.append(_student_row(task, entry.name, "recipe", entry.trials, gain, closed))
    return rows


def _student_row(
    task: Task,
    name: str,
    role: str,
    trials: list[Trial],
    difference: Difference | None = None,
    closed: float | None = None,
) -> Row:
    costs = [trial.record["costs"]["student"] for trial in trials]
    cost = {key: statistics.median(each[key] for each in costs) for key in costs[0]}
    seconds = statistics.mean(trial.record["timings"]["steps"] for trial in trials)
    shared = [key for key in trials[0].metrics if all(key in trial.metrics for trial in trials)]
    metrics = {key: statistics.mean(t.metrics[key] for t in trials) for key in shared if not key.startswith("teacher.")}
    return Row(
        name,
        role,
        [float(task.aggregate(trial.student)) for trial in trials],
        cost,
        seconds,
        difference,
        closed,
        metrics,
    )


def _scores_of(trials: list[Trial]) -> list[np.ndarray]:
    return [trial.student for trial in trials]


def table_of(task: Task, rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    header = ["", task.score, "Gain (95% interval)", "Lead closed", "Parameters", "Latency", "Training"]
    cells = []
    for row in rows:
        record, gain = row.to_record(), row.difference
        cells.append(
            [
                row.name,
                shown(task, record["mean"])
                + ("" if record["spread"] is None else f" ± {shown(task, record['spread'])}"),
                f"{shown(task, gain.mean, True)} ({interval(task, gain)})" if gain else "",
                "" if row.lead_closed is None else f"{row.lead_closed:.0%}",
                f"{row.cost['parameters'] / 1e6:,.2f} M",
                f"{row.cost['latency_ms']:.1f} ms",
                duration(row.seconds),
            ]
        )
    return header, cells


def best_of(entries: list[Entry]) -> Entry:
    return max(entries, key=lambda entry: (len(entry.trials) > 1 and entry.gain.low > 0, entry.gain.mean))


def verdict(task: Task, entries: list[Entry]) -> str:
    best = best_of(entries)
    gain, rival = best.gain, best.baseline.name if best.baseline.is_recipe else ""
    lead, what = (None, "The change") if rival else (best.lead, "Distillation")
    size = f"{shown(task, abs(gain.mean))} {task.score_unit}".rstrip()
    alone = "the student alone" if best.baseline.trials[0].record.get("steps", 1) else "the student before distillation"
    side = "above" if gain.mean >= 0 else "below"
    figures = f"{best.name} is {size} {side} {rival or alone} (95% interval {interval(task, gain)})"
    if len(best.trials) == 1:
        advice = f" The teacher is no better than the student alone: {best.advice}." if lead and lead.mean <= 0 else ""
        return f"With one seed, {figures}. That leaves out training's own noise: a verdict needs more seeds.{advice}"
    if gain.low > 0:
        return f"{what} helped: {figures}."
    finding = f"{what} hurt" if gain.high < 0 else "There is no measurable gain"
    if lead and lead.mean <= 0:
        return f"{finding}, and the teacher is no better than the student alone: {best.advice}."
    return f"{finding}: {figures}."
