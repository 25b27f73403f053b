"""The page of a comparison."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kdforge.api.panel import Panel, Picture
from kdforge.api.task import Task
from kdforge.artifacts.report.charts import ALONE, STUDENT, TEACHER, curve
from kdforge.artifacts.report.page import write_page
from kdforge.artifacts.report.paths import listing_of
from kdforge.artifacts.report.run_report import curves_panel
from kdforge.engine.log import read_log
from kdforge.engine.scores import shown
from kdforge.recipe.schema import Table
from kdforge.runtime.console import metric_text
from kdforge.workflows.comparison.outcome import Baseline, Entry, Row, best_of, table_of


def write_comparison_report(
    folder: Path,
    task: Task,
    result: Table,
    entries: list[Entry],
    rows: list[Row],
    recipes: Mapping[str, Table],
    is_tuned: bool,
) -> None:
    best, (header, cells) = best_of(entries), table_of(task, rows)
    detailed = best_of([entry for entry in entries if entry.trials[0].reporters] or entries)  # kept ones have no panels
    first = detailed.trials[0]
    results = Panel(
        title="Results",
        text=f"Mean ± standard deviation over {len(best.trials)} seeds, on {len(first.student):,} validation samples. "
        "A gain is over the baseline, paired by seed and by sample. Latency is for one sample.",
        header=header,
        rows=cells,
        pictures=[_progress(task, entry) for entry in entries],
    )
    details = [panel for reporter in first.reporters for panel in reporter.panels()]
    panels = [
        results,
        *(
            replace(panel, title=f"{panel.title}: {detailed.name}, first seed")
            for panel in (curves_panel(read_log(first.folder)), *details)
        ),
        _metrics_panel([row for row in rows if row.metrics]),
        *_settings_panels(task, entries, is_tuned),
        *(Panel(title=f"Recipe: {name}", listing=listing_of(tables)) for name, tables in recipes.items()),
    ]
    with_samples = all(tables.get("report_samples", True) for tables in recipes.values())
    title = f"kdforge compare: {', '.join(recipes)}"
    write_page(folder, title, result["verdict"], result["findings"], panels, with_samples)


def _progress(task: Task, entry: Entry) -> Picture:
    distilled, alone = ([read_log(trial.folder) for trial in side.trials] for side in (entry, entry.baseline))
    lines = [("teacher", TEACHER, distilled[0], f"teacher.{task.score}")]
    lines += [("baseline", ALONE, rows, f"student.{task.score}") for rows in alone]
    lines += [("recipe", STUDENT, rows, f"student.{task.score}") for rows in distilled]
    return curve(f"{task.score} of {entry.name}, a line for each seed", lines)


def _metrics_panel(rows: list[Row]) -> Panel:
    names = dict.fromkeys(name for row in rows for name in row.metrics)
    cells = [[name, *(metric_text(row.metrics[name]) if name in row.metrics else "" for row in rows)] for name in names]
    return Panel(title="Metrics", text="Means over the seeds.", header=["", *(row.name for row in rows)], rows=cells)


def _settings_panels(task: Task, entries: list[Entry], is_tuned: bool) -> list[Panel]:
    sides: list[Baseline | Entry] = [*dict.fromkeys(entry.baseline for entry in entries), *entries]
    rows = [
        [side.name, setting, shown(task, score) or "diverged", "chosen" if setting == side.setting else ""]
        for side in sides
        for setting, score in side.tried.items()
    ]
    alone = "The same student for the same steps, on full batches of labelled samples with fresh augmentation. "
    chosen = (
        "Each side keeps the setting whose first seed scored best on withheld training samples."
        if is_tuned
        else "It keeps the setting whose first seed scored best on the validation samples, which can only favour it."
    )
    text, title = alone * (not entries[0].baseline.is_recipe) + chosen, "Tuning" if is_tuned else "The baseline"
    return [Panel(title=title, text=text, header=["", "Setting", task.score, ""], rows=rows)] if rows else []
