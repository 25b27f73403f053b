"""A recipe's scores, kept in its folder, so that it stays in the table when other recipes join the comparison."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from kdforge.api.task import Task
from kdforge.engine.scores import listed
from kdforge.runtime.records import read_json, write_json
from kdforge.workflows.comparison.outcome import Baseline, Entry, Trial

SCORES_FILE = "scores.json"


def keep(entry: Entry, comparison: Path, validation: str) -> None:
    def plain(trials: list[Trial]) -> list[dict[str, Any]]:
        return [
            vars(trial)
            | {"folder": trial.folder.relative_to(comparison).as_posix(), "reporters": []}
            | {"student": listed(trial.student), "teacher": listed(trial.teacher)}
            for trial in trials
        ]

    baseline = vars(entry.baseline) | {"trials": plain(entry.baseline.trials)}
    kept = vars(entry) | {"trials": plain(entry.trials), "baseline": baseline}
    kept = {field.name: kept[field.name] for field in fields(entry) if field.name != "task"}
    write_json(comparison / entry.name / SCORES_FILE, {"validation": validation, "entry": kept})


def kept_entry(comparison: Path, name: str, task: Task) -> tuple[Entry, str] | None:
    """The entry, and the hash of the samples that it was scored on."""

    def trial(plain: dict[str, Any]) -> Trial:
        for role in ("student", "teacher"):
            plain[role] = plain[role] and np.array(plain[role], float)
        return Trial(**plain | {"folder": comparison / plain["folder"]})

    if not (saved := read_json(comparison / name / SCORES_FILE)):
        return None
    entry = saved["entry"]
    baseline = Baseline(**entry["baseline"] | {"trials": list(map(trial, entry["baseline"]["trials"]))})
    entry |= {"task": task, "trials": list(map(trial, entry["trials"])), "baseline": baseline}
    return Entry(**entry), saved["validation"]
