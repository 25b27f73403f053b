"""Whether a run may continue, by its records. Nothing here imports torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kdforge.runtime.errors import Problems, UserError, dotted
from kdforge.runtime.records import FORMAT, read_json

# These say where the data is or how the work fits the machine; the data's contents are compared apart.
_FREE_TO_CHANGE = (
    "data.cache_gb",
    "data.path",
    "teacher.cache",
    "teacher.cache_gb",
    "train.checkpoint_seconds",
    "train.compile",
    "train.cuda_graphs",
    "train.micro_batch",
    "train.workers",
    ".trust_code",
)
ONLY_OUTPUT = ("report", "report_samples", "trackers", "export")


def first_format(record: dict[str, Any] | None) -> int:
    """That of a run or a comparison when it began."""
    return record.get("first_format", record.get("format", FORMAT)) if record else FORMAT


def awaits_export(folder: Path) -> bool:
    """Whether its recipe ends with a file that has not been written."""
    record = read_json(folder / "run.json") or {}
    return "export" in record.get("recipe", {}) and not (folder / "exports.json").exists()


def refuse_changed_recipe(before: dict[str, Any], now: dict[str, Any]) -> None:
    problems = Problems()
    for key, old, new in _differences(before, now):
        if not (key.endswith(_FREE_TO_CHANGE) or key.partition(".")[0] in ONLY_OUTPUT):
            problems.add(key, f"the run began with {old}, and now has {new}. Undo that, or start a new run.")
    problems.raise_any()


def refuse_changed_contents(before: dict[str, str], now: dict[str, str]) -> None:
    """A hash that is written CONDITIONS/HASH can be compared only under the same conditions."""

    def differs(old: str, new: str) -> bool:
        return old != new and ("/" not in old or old.partition("/")[0] == new.partition("/")[0])

    if changed := [name for name in before if differs(before[name], now.get(name, ""))]:
        raise UserError(f"changed since the run began: {', '.join(changed)}. Undo that, or start a new run.")


def _differences(before: Any, now: Any, key: str = "") -> Iterator[tuple[str, str, str]]:
    if key == "stage" and before and now and len(before) == len(now):
        before, now = dict(enumerate(before)), dict(enumerate(now))
    if isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from _differences(before.get(name), now.get(name), dotted(key, name))
    elif before != now:
        yield key, _shown(before), _shown(now)


def _shown(value: Any) -> str:
    return "none" if value is None else json.dumps(value)
