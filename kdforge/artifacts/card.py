"""`student/README.md`: what a saved student is, how good it is, and how to use it."""

from pathlib import Path
from typing import Any

from kdforge.api.task import Task
from kdforge.artifacts.report.paths import without_folders
from kdforge.runtime.console import metric_text, printable
from kdforge.runtime.files import replacing

CARD_FILE = "README.md"
_MOST_CLASSES = 30


def write_card(folder: Path, task: Task, result: dict[str, Any]) -> None:
    """From what `result.json` holds. Its header is the one that the Hugging Face hub reads."""
    samples, classes, cost = result["samples"], result["classes"], result["costs"]["student"]
    more = f" and {len(classes) - _MOST_CLASSES:,} more" * (len(classes) > _MOST_CLASSES)
    lines = [
        f"---\nlibrary_name: kdforge\ntags: [{'knowledge-distillation' * ('teacher' in result['models'])}]\n---\n",
        f"# {_code(_name(result, 'student'))}\n",
        f"A model of {cost['parameters'] / 1e6:,.2f} M parameters for the task {_code(result['task'])}. kdforge "
        f"{result['versions']['kdforge']} trained it for {result['steps']:,} steps on {samples['train']:,} samples, "
        f"of which {samples['labelled']:,} were labelled.\n",
        *[f"Its outputs, in order: {', '.join(map(_code, classes[:_MOST_CLASSES]))}{more}.\n"] * bool(classes),
        "## Where it comes from\n\n| | Model | Licence |\n|---|---|---|",
        *(
            f"| {title} | {_code(_name(result, role))} | {_code(licence) if licence else 'not known'} |"
            for role, title in (("teacher", "Teacher"), ("student", "The student's start"))
            if (licence := result["licences"].get(role)) is not None
        ),
        "\nThe terms of these, and of the training data, may bind this model too.\n",
        f"## Scores\n\nOn {samples['val']:,} validation samples, from one run.\n\n| Metric | Value |\n|---|---|",
        *(f"| {_code(name)} | {metric_text(value)} |" for name, value in result["metrics"].items()),
        *(f"\n{_code(finding)}" for finding in result["findings"]),
        f"\n## Use\n\nIn this folder:\n\n```python\n{_usage(task)}\n```",
    ]
    with replacing(folder / CARD_FILE) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _usage(task: Task) -> str:
    item = task.example_item()
    imports = "import kdforge" + "\nimport torch" * ("torch." in item)
    method = "embed" if task.predicts_from == ("embedding",) else "predict"
    return f'{imports}\n\nstudent = kdforge.load(".")' + f"\nprint(student.{method}({item}))" * bool(item)


def _name(result: dict[str, Any], role: str) -> str:
    return ", ".join(map(without_folders, result["models"][role].splitlines()))


def _code(text: str) -> str:
    """Users' text stays text."""
    return "`" + printable(text).replace("`", "'").replace("|", "\\|").replace("\n", " ") + "`"
