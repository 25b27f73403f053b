"""What a search says at its end: one sentence, tables, and the report."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from kdforge.api.panel import Panel
from kdforge.artifacts.export.exported import open_exported
from kdforge.artifacts.report.page import write_page
from kdforge.artifacts.report.paths import listing_of, without_folders
from kdforge.engine.scores import Difference, interval, shown
from kdforge.runtime.console import duration
from kdforge.runtime.records import read_json
from kdforge.workflows.searching.field import Field
from kdforge.workflows.searching.final import BEST
from kdforge.workflows.searching.frontier import frontier, frontier_chart
from kdforge.workflows.searching.race import Trial
from kdforge.workflows.searching.setting import Setting
from kdforge.workflows.searching.students import figures


@dataclass
class Outcome:
    """Of a search whose `best` folder is there. `gain` is distillation's, on the validation set, in short runs."""

    setting: Setting
    field: Field
    trials: list[Trial]
    winner: Trial
    gain: Difference | None
    is_finished: bool

    def _read(self, name: str) -> dict[str, Any]:
        return read_json(self.setting.journal.path / BEST / name) or {}

    @cached_property
    def file(self) -> dict[str, Any]:
        name, file = next(iter(self._read("exports.json")["files"].items()))
        path, setting = f"{BEST}/exports/{name}", self.setting
        if file["score"] is None:  # an export has no teacher to score against
            scores = setting.scores(open_exported(setting.journal.path / path), setting.data)
            file |= {"score": float(setting.task.aggregate(scores)), "samples": len(scores)}
        return {"path": path, **file}

    @cached_property
    def verdict(self) -> str:
        task, teacher, gain = self.setting.task, self.field.teacher, self.gain
        taught = teacher and self.winner.is_taught and f"taught by {without_folders(teacher.candidate.title)}"
        who = f"{without_folders(self.winner.entrant.title)}, {taught or 'trained alone'},"
        cost = figures(self.file["latency_ms"], self.file["bytes"])
        result = f"{task.score} {shown(task, self.file['score'])} at {cost}"
        if not self.is_finished:
            return f"The search was stopped, and the best so far is {who} with {result} after a short run."
        if not gain:
            return f"{who} won with {result}, and no trial could tell whether distillation helps."
        effect = "helped" if gain.low > 0 else "hurt" if gain.high < 0 else "made no measurable difference"
        size = f"{shown(task, gain.mean, True)} {task.score_unit}".rstrip() + f", 95% interval {interval(task, gain)}"
        return f"{who} won with {result}, and in equal short runs distillation {effect} ({size})."

    @property
    def findings(self) -> list[str]:
        is_over = max(self.setting.request.excess(self.file["latency_ms"], self.file["bytes"])) > 1
        again = f"The file is over the budget now, though it took {self.winner.entrant.figures} before training."
        return [*(self._read("result.json")["findings"] if self.is_finished else ()), *[again] * is_over]

    def record(self) -> dict[str, Any]:
        """What `result.json` holds."""
        trials = [
            {"student": trial.entrant.title, "training": trial.training}
            | {key: getattr(trial.entrant, key) for key in ("latency_ms", "size")}
            | {key: getattr(trial, key) for key in ("round", "steps", "score", "folder")}
            for trial in self.trials
        ]
        return {
            "verdict": self.verdict,
            "score": self.setting.task.score,
            "file": self.file,
            "metrics": self._read("result.json")["metrics"],
            "gain": self.gain and asdict(self.gain),
            "findings": self.findings,
            "trials": trials,
            "licences": {name: licence for name, licence in self.field.licences.items() if licence},
            "seconds": round(self.setting.journal.spent, 1),
            "hardware": self.setting.hardware.describe(),
        }

    def race_panel(self) -> Panel:
        task, on_frontier = self.setting.task, frontier(self.trials)
        rows = [
            [
                f"{self.field.entrants.index(trial.entrant) + 1}. {without_folders(trial.entrant.title)}",
                trial.training,
                f"{trial.round}",
                f"{trial.steps:,}",
                f"{trial.entrant.latency_ms:.2f} ms",
                shown(task, trial.score),
                "chosen" if trial == self.winner else "frontier" * (trial in on_frontier),
            ]
            for trial in self.trials
        ]
        text = (
            f"Short runs, scored on {len(self.setting.tuning.val):,} withheld training samples. Within a round each "
            "student trains for the same time, and the frontier is the first round's. These scores only rank them."
        )
        header = ["Student", "Trained on", "Round", "Steps", "Latency", self.setting.trials_score, ""]
        return Panel(title="The race", text=text, header=header, rows=rows)

    def write_report(self) -> None:
        setting, field, race = self.setting, self.field, self.race_panel()
        chart = frontier_chart(setting.task, self.trials, field.entrants, self.winner, setting.request.latency)
        text = (
            f"The score above is the exported file's, on {self.file['samples']:,} validation samples that no choice "
            f"was made on. The search took {duration(setting.journal.spent)}."
        )
        panels = [
            Panel(title="Score against latency", text=text, pictures=[chart]),
            race,
            students_panel(field),
            teachers_panel(field),
            Panel(title="The recipe in `best`", listing=listing_of(self._read("run.json")["recipe"])),
        ]
        title = f"kdforge search: {setting.journal.path.resolve().name}"
        write_page(setting.journal.path, title, self.verdict, self.findings, panels, with_samples=False)


def students_panel(field: Field) -> Panel:
    rows = [
        [
            without_folders(each.title),
            f"{each.latency_ms:.2f} ms",
            f"{each.size / 1e6:,.1f} MB",
            field.licences[each.student.name],
            "" if each.speed else "over the budget",
        ]
        for each in field.timed
    ]
    rows += [[without_folders(name), "", "", "", "skipped"] for name in field.skipped]
    text = "Each was exported before any training, and timed on one sample in onnxruntime."
    return Panel(title="Students", text=text, header=["Student", "Latency", "Size", "Licence", ""], rows=rows)


def teachers_panel(field: Field) -> Panel:
    rows = [
        [
            without_folders(row.candidate.title),
            "" if row.score is None else f"{100 * row.score:.1f}",
            f"{row.speed:,.0f}" if row.speed else "",
            field.licences.get(row.candidate.name, ""),
            "chosen" if row == field.teacher else row.remark,
        ]
        for row in field.teachers
    ]
    text = f"Screened on {field.screened_samples:,} training samples. A slower teacher leaves time for fewer views."
    return Panel(title="Teachers", text=text, header=["Teacher", "Score", "Samples/s", "Licence", ""], rows=rows)
