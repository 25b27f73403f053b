"""`kdforge eval`."""

import json
from pathlib import Path

from kdforge.runtime.console import Console
from kdforge.runtime.records import FORMAT
from kdforge.workflows.evaluate import evaluate
from kdforge.workflows.summary import show_metrics

_SAMPLES = {"holdout": "held-out samples", "all": "samples"}


def main(folder: str, data: str | None, split: str, as_json: bool, trust_code: bool) -> None:
    console = Console()
    metrics, parts = evaluate(Path(folder), data, split, console, trust_code)
    scored, count = parts.data, len(parts.data.val)
    if as_json:
        about = {"split": scored.val_name, "left_out": dict(scored.left_out), "findings": scored.findings}
        print(json.dumps({"format": FORMAT, "samples": {"val": count}, **about, "metrics": metrics}, indent=2))
    else:
        show_metrics(console, {"student": parts.student.describe()}, metrics)
        samples = _SAMPLES.get(scored.val_name, f"samples of the {scored.val_name} split")
        console.say(" ".join([f"Measured on {count:,} {samples}.", *scored.findings]))
