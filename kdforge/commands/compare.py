"""`kdforge compare`: each recipe's student against the same student on the labels alone."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from kdforge.commands.execute import contents_of, explained, resumable, store_root
from kdforge.commands.run import PathLike, Result, check_processes
from kdforge.comparison.contender import Contender
from kdforge.comparison.outcome import Baseline, Entry, rows_of, table_of, verdict
from kdforge.console import Console, duration
from kdforge.errors import UserError, in_file
from kdforge.files import digest
from kdforge.recipe.load import as_resolved_today, load_recipe
from kdforge.recipe.schema import Recipe
from kdforge.recipe.source import Overrides, RecipeLike
from kdforge.report.comparison_report import write_comparison_report
from kdforge.report.page import REPORT_FILE
from kdforge.run_folder.folder import RunFolder
from kdforge.run_folder.record import FORMAT, refuse_changed_contents, refuse_changed_recipe
from kdforge.training.hardware import Hardware
from kdforge.training.job import assemble
from kdforge.training.signals import signals_raised

_MOST_SEEDS = 1000


def compare(
    *recipes: RecipeLike,
    seeds: int = 3,
    data: PathLike | None = None,
    set: Overrides = (),
    out: PathLike | None = None,
    processes: int = 1,
    quiet: bool = False,
) -> Result:
    """Train each recipe and its baseline with several seeds, as `kdforge compare` does. The same call continues."""
    if not recipes:
        raise UserError("name at least one recipe to compare.")
    overrides = set if isinstance(set, str | Mapping) else list(set)
    named: dict[str, Recipe] = {}
    for recipe in (load_recipe(each, data, overrides) for each in recipes):
        stem = Path(recipe.source).stem
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        named[next(name for name in names if name not in named)] = recipe
    return _compare(named, seeds, out, processes, quiet)


def compare_command(recipes: Sequence[str], **options: Any) -> None:
    compare(*recipes, **options)


def resume_comparison(
    folder: Path, record: dict[str, Any], data: PathLike | None, overrides: Overrides, processes: int, quiet: bool
) -> Result:
    named = {name: load_recipe(record["recipes"][name], data, overrides) for name in record["compared"]}
    return _compare(named, record["seeds"], folder, processes, quiet)


def _compare(recipes: dict[str, Recipe], seeds: int, out: PathLike | None, processes: int, quiet: bool) -> Result:
    if not 1 <= seeds <= _MOST_SEEDS:
        raise UserError(f"--seeds should be from 1 to {_MOST_SEEDS:,}, not {seeds}.")
    if "LOCAL_RANK" in os.environ:
        raise UserError("a comparison starts its own processes. Give it --processes, and no launcher.")
    check_processes(processes)
    started, console, contenders = time.monotonic(), Console(quiet), []
    with ExitStack() as stack:
        stack.enter_context(signals_raised())
        for name, recipe in recipes.items():
            hardware = Hardware(recipe.stages[0].train.precision, recipe.stages[0].train.workers)
            stack.enter_context(hardware.own_random_numbers())
            with in_file(recipe.source), explained():
                job = assemble(recipe, hardware, console, stack.enter_context(store_root(recipe)))
                stack.callback(job.close)
                contenders.append(Contender(name, job, seeds, processes, quiet))
                contenders[-1].check()
                _refuse_other_validation(contenders[0], contenders[-1])
        tables = {name: recipe.to_table() for name, recipe in recipes.items()}
        contents = {each.name: contents_of(each.job) for each in contenders}
        # Named by what is compared, so that the same command finds it again.
        path = Path(out or f"runs/compare-{next(iter(recipes))}-{digest(json.dumps([tables, contents]))[:8]}")
        folder = stack.enter_context(RunFolder.claim(path, hardware, resume=True, kind="comparison"))
        _record(folder, tables, contents, seeds)
        with resumable(path), explained():
            entries = _entries(contenders, path)
            task, rows = contenders[0].job.task, rows_of(entries)
            result: dict[str, Any] = {
                "format": FORMAT,
                "verdict": verdict(task, entries),
                "score": task.score,
                "seeds": seeds,
                "samples": {"val": len(entries[0].trials[0].student)},
                "rows": [row.to_record() for row in rows],
                "baselines": {
                    e.baseline.name: {"chosen": e.baseline.setting, "tried": e.baseline.tried} for e in entries
                },
                "hardware": hardware.describe(),
            }
            if reported := any(recipe.report for recipe in recipes.values()):
                write_comparison_report(path, task, result["verdict"], entries, rows, tables)
            folder.write("result.json", result)
    console.table(*table_of(task, rows))
    console.say(result["verdict"])
    where = f"The report is {path / REPORT_FILE}" if reported else f"The runs are in {path}"
    console.note(f"The comparison took {duration(time.monotonic() - started)}. {where}")
    return Result(path, result)


def _refuse_other_validation(first: Contender, other: Contender) -> None:
    ours, theirs = first.job.data, other.job.data
    if ours.val.fingerprint != theirs.val.fingerprint or ours.classes != theirs.classes:
        message = f"{other.name} is validated on other samples than {first.name}. Give all recipes the same [data]."
        raise UserError(message, "data")


def _record(folder: RunFolder, tables: dict[str, Any], contents: dict[str, Any], seeds: int) -> None:
    """Recipes and seeds may be added to a comparison, but one that has begun can't change."""
    before = folder.read("comparison.json") or {"recipes": {}, "contents": {}}
    for name in tables.keys() & before["recipes"].keys():
        with in_file(name):
            refuse_changed_recipe(as_resolved_today(before["recipes"][name]), tables[name])
            refuse_changed_contents(before["contents"][name], contents[name])
    every = {"recipes": before["recipes"] | tables, "contents": before["contents"] | contents}
    folder.write("comparison.json", {"seeds": seeds, "compared": list(tables), **every})


def _entries(contenders: list[Contender], folder: Path) -> list[Entry]:
    keys = [contender.baseline_key for contender in contenders]
    baselines: dict[str, Baseline] = {}
    for contender in contenders:  # all first: a teacher can turn out to be a mistake
        with in_file(contender.job.recipe.source):
            contender.fit_teacher()
    entries = []
    for contender, key in zip(contenders, keys, strict=True):
        if key not in baselines:
            name = "baseline" if keys.count(key) == len(keys) else f"baseline of {contender.name}"
            baselines[key] = contender.baseline(name, folder / f"baseline-{key}")
        entries.append(contender.entry(baselines[key], folder / contender.name))
    return entries
