"""The closing table."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from kdforge.artifacts.report.page import REPORT_FILE
from kdforge.runtime.console import Console, duration, metric_text

if TYPE_CHECKING:
    from kdforge.engine.parts import Parts


def show_metrics(console: Console, columns: dict[str, dict[str, str]], metrics: dict[str, float]) -> None:
    """`columns` describes the teacher, if there is one, and the student. A metric of neither goes under the student."""
    for name, value in metrics.items():
        role, _, rest = name.partition(".")
        columns.get(role, columns["student"])[rest if role in columns else name] = metric_text(value)
    rows = dict.fromkeys(row for column in reversed(columns.values()) for row in column)
    console.table(["", *columns], ([row, *(column.get(row, "") for column in columns.values())] for row in rows))


def show_result(parts: Parts, result: dict[str, Any], student: Path, has_report: bool) -> None:
    console, teacher = parts.console, parts.teacher.plugin
    columns = {"teacher": teacher.describe()} if teacher else {}
    show_metrics(console, columns | {"student": parts.student.describe()}, result["metrics"])
    if result["audition"].get("dropped"):
        console.say(result["audition"]["finding"])
    saved, samples = result["saved"], result["samples"]["val"]
    console.say(f"Measured on {samples:,} validation samples. The run took {duration(result['timings']['total'])}.")
    for finding in filter(None, [parts.task.unscored_verdict(result["metrics"]), *result["findings"]]):
        console.say(finding)
    chosen_on = f"{saved['withheld']:,} withheld training samples" if saved["withheld"] else "the validation samples"
    which = f"the best by {saved['by']} on {chosen_on}, epoch" if saved["choice"] == "best" else "the last epoch,"
    console.say(f"The student ({which} {saved['epoch']}) is saved in {student}")
    if has_report:
        console.say(f"The report is {student.with_name(REPORT_FILE)}")


def say_finished(folder: Path, console: Console) -> None:
    console.say(f"This run has already finished. The student is in {folder / 'student'}")
