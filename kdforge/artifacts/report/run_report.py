"""The page of one run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kdforge.api.data import Dataset
from kdforge.api.panel import Panel, Reporter
from kdforge.api.task import Task
from kdforge.artifacts.report.charts import STUDENT, TEACHER, Rows, curve
from kdforge.artifacts.report.geometry import Geometry
from kdforge.artifacts.report.page import write_page
from kdforge.artifacts.report.paths import listing_of, without_folders
from kdforge.engine.log import read_log
from kdforge.engine.scores import shown
from kdforge.recipe.schema import Recipe
from kdforge.runtime.console import metric_text

_NOT_CURVES = ("step", "epoch", "stage", "final")


def reporters_of(recipe: Recipe, task: Task, data: Dataset) -> list[Reporter]:
    return [Geometry(data.val), *task.reporters(data)] if recipe.report else []


def write_run_report(folder: Path, recipe: Recipe, task: Task, result: dict[str, Any], panels: Sequence[Panel]) -> None:
    listing = Panel(title="Recipe", listing=listing_of(recipe.to_table()))
    every = [cost_panel(task, result, {}), curves_panel(read_log(folder)), *panels, metrics_panel(result), listing]
    write_page(
        folder,
        f"kdforge run: {folder.resolve().name}",
        _verdict(recipe, task, result),
        result["findings"],
        every,
        recipe.report_samples,
    )


def _verdict(recipe: Recipe, task: Task, result: dict[str, Any]) -> str:
    student, teacher = (shown(task, result["scores"].get(role)) for role in ("student", "teacher"))
    if not student:
        unscored = (
            "The validation samples have nothing to score the student against, so this run can't say how good it is."
        )
        return f"{unscored} {task.unscored_verdict(result['metrics'])}".strip()
    if not recipe.teacher:
        return f"With no teacher, the student's {task.score} is {student}."
    scores = f"The student's {task.score} is {student}" + (f", and the teacher's {teacher}." if teacher else ".")
    audition = result.get("audition", {}).get("finding", "")
    return f"{scores} {audition} One run can't tell whether distillation helped: `kdforge compare` can."


def metrics_panel(result: dict[str, Any]) -> Panel:
    rows = [[name, metric_text(value)] for name, value in result["metrics"].items()]
    text = f"Of the saved student, on {result['samples']['val']:,} validation samples."
    return Panel(title="Metrics", text=text, header=["Metric", "Value"], rows=rows)


def cost_panel(task: Task, result: dict[str, Any], exports: dict[str, Any]) -> Panel:
    def row(name: str, cost: dict[str, float], score: float | None) -> list[str]:
        counts = f"{cost['parameters'] / 1e6:,.2f} M", f"{cost['multiply_adds'] / 1e6:,.1f} M"
        size = cost.get("bytes", 4 * cost["parameters"])
        return [name, f"{size / 1e6:,.1f} MB", *counts, f"{cost['latency_ms']:.2f} ms", shown(task, score)]

    costs, hardware = result["costs"], result["hardware"]
    names = {role: ", ".join(map(without_folders, name.splitlines())) for role, name in result["models"].items()}
    rows = [row(f"{role}: {names[role]}", cost, result["scores"][role]) for role, cost in costs.items()]
    rows += [row(name, costs["student"] | file, file["score"]) for name, file in exports.items()]
    text = f"For one sample, in PyTorch and float32, on {hardware['name']} (threads: {hardware['threads']})."
    text += " A file is timed in its own runtime, on the CPU that exported it." if exports else ""
    header = ["Model", "Size", "Parameters", "Multiply-adds", "Latency", task.score]
    return Panel(title="Size and speed", text=text, header=header, rows=rows)


def curves_panel(rows: Rows, title: str = "Curves") -> Panel:
    """A metric of the final evaluation alone has no curve."""
    names = dict.fromkeys(name for row in rows if "final" not in row for name in row if name not in _NOT_CURVES)
    pictures = []
    for name in sorted(names, key=lambda name: (not name.startswith("loss"), name == "lr")):
        role, _, metric = name.partition(".")
        if role == "student":
            lines = [("student", STUDENT, rows, name), ("teacher", TEACHER, rows, f"teacher.{metric}")]
            pictures.append(curve(metric, lines))
        elif role != "teacher":
            pictures.append(curve(name, [(name, STUDENT, rows, name)]))
    return Panel(
        title=title, text="Each term is shown unweighted, and `loss` is their weighted sum.", pictures=pictures
    )
