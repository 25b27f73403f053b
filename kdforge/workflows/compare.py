"""Compares each recipe's student with the same student on the labels alone."""

import json
import os
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count, product
from pathlib import Path
from typing import Any

from kdforge.api.task import Task
from kdforge.artifacts.folder import RunFolder
from kdforge.artifacts.record import first_format, refuse_changed_contents, refuse_changed_recipe
from kdforge.artifacts.report.page import REPORT_FILE
from kdforge.engine.parts import Parts
from kdforge.recipe.load import as_resolved_today, load_recipe
from kdforge.recipe.schema import Recipe
from kdforge.recipe.source import Overrides, RecipeLike, settings_of
from kdforge.runtime.console import Console, duration
from kdforge.runtime.errors import UserError, in_file
from kdforge.runtime.files import PathLike, digest
from kdforge.runtime.records import FORMAT, read_json
from kdforge.runtime.signals import signals_raised
from kdforge.user_code.trust import named_by_a_folder, record_as_own
from kdforge.workflows.build import built, hardware_for
from kdforge.workflows.comparison.experiment import Experiment
from kdforge.workflows.comparison.grid import Varied, grid
from kdforge.workflows.comparison.kept import keep, kept_entry
from kdforge.workflows.comparison.outcome import Baseline, Entry, Row, rows_of, table_of, verdict
from kdforge.workflows.comparison.report import write_comparison_report
from kdforge.workflows.failures import explained, resumable
from kdforge.workflows.start import Result, check_processes

_MOST_SEEDS = 1000


@dataclass(frozen=True)
class _Rules:
    """They hold for every row of a comparison. `against` names the recipe that stands in the baseline's place."""

    against: str = ""
    tune: bool = False

    @classmethod
    def of(cls, record: dict[str, Any]) -> _Rules:
        return cls(**record.get("rules", {}))

    def __str__(self) -> str:
        return f"{f'--against {self.against}' if self.against else 'no --against'} and {'no ' * (not self.tune)}--tune"


def compare(
    *recipes: RecipeLike,
    seeds: int = 3,
    vary: Varied = (),
    against: RecipeLike | None = None,
    tune: bool = False,
    data: PathLike | None = None,
    set: Overrides = (),
    out: PathLike | None = None,
    processes: int = 1,
    quiet: bool = False,
) -> Result:
    """Train each recipe and its baseline with several seeds, as `kdforge compare` does. The same call continues.

    `vary` holds "key=a,b" strings, or maps dotted keys to lists of values.
    """
    if not recipes:
        raise UserError("name at least one recipe to compare.")
    overrides, named = settings_of(set), dict[str, Recipe]()

    def add(recipe: RecipeLike, suffix: str, keys: dict[str, Any]) -> str:
        loaded = load_recipe(recipe, data, overrides | keys)
        stem = Path(loaded.source).stem + suffix
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        named[name := next(name for name in names if name not in named)] = loaded
        return name

    rival = "" if against is None else add(against, "", {})
    for recipe, combination in product(recipes, grid(vary)):
        add(recipe, *combination)
    return _compare(named, seeds, _Rules(rival, tune), out, processes, quiet)


def resume_comparison(
    folder: Path, record: dict[str, Any], data: PathLike | None, overrides: Overrides, processes: int, quiet: bool
) -> Result:
    named = {name: load_recipe(record["recipes"][name], data, overrides) for name in record["compared"]}
    return _compare(named, record["seeds"], _Rules.of(record), folder, processes, quiet)


def _compare(
    recipes: dict[str, Recipe], seeds: int, rules: _Rules, out: PathLike | None, processes: int, quiet: bool
) -> Result:
    if not 1 <= seeds <= _MOST_SEEDS:
        raise UserError(f"--seeds should be from 1 to {_MOST_SEEDS:,}, not {seeds}.")
    if "LOCAL_RANK" in os.environ:
        raise UserError("a comparison starts its own processes. Give it --processes, and no launcher.")
    check_processes(processes)
    started, console = time.monotonic(), Console(quiet)
    record = read_json(Path(out, "comparison.json")) if out else None
    if record and _Rules.of(record) != rules:
        raise UserError(f"the comparison in {out} began with {_Rules.of(record)}. Repeat that, or give another --out.")
    with ExitStack() as stack:
        stack.enter_context(signals_raised())
        begin = partial(
            _experiment,
            stack,
            console,
            processes=processes,
            quiet=quiet,
            first_format=first_format(record),
            rules=rules,
        )
        experiments = [begin(name, recipe, seeds) for name, recipe in recipes.items()]
        kept = _earlier_entries(Path(out or ""), record, recipes, experiments[0].parts.task)
        for name in (name for name, entry in kept.items() if entry is None):  # format 1 kept no scores
            with named_by_a_folder(trust_code=False):
                finished = len(list(Path(out or "", name).glob("seed-*/result.json")))
                experiments.append(begin(name, load_recipe((record or {})["recipes"][name]), finished))
        earlier = {name: entry for name, entry in kept.items() if entry}
        _refuse_other_validation({e.name: e.validation for e in experiments} | {n: e[1] for n, e in earlier.items()})
        tables = {each.name: each.plan.recipe.to_table() for each in experiments}
        contents = {each.name: each.provenance.contents(each.plan.recipe, each.parts) for each in experiments}
        # Named by what is compared, so that the same command finds it again.
        asked = json.dumps([tables, contents, *[asdict(rules)] * (rules != _Rules())])
        path = Path(out or f"runs/compare-{next(iter(recipes)).partition(',')[0]}-{digest(asked)[:8]}")
        first = experiments[0].parts
        folder = stack.enter_context(RunFolder.claim(path, first.hardware, resume=True, kind="comparison"))
        record = _record(folder, experiments, tables, contents, list(recipes), rules)
        with resumable(path), explained():
            entries = _entries(
                experiments, [entry for entry, _ in earlier.values()], path, record["baselines"], rules.against
            )
            entries.sort(key=lambda entry: list(record["recipes"]).index(entry.name))
            task, rows = first.task, rows_of(entries)
            result = _result(first, entries, rows, seeds)
            if reported := any(recipe.report for recipe in recipes.values()):
                listed = {entry.name: record["recipes"][entry.name] for entry in entries}
                listed |= {rules.against: record["recipes"][rules.against]} if rules.against else {}
                write_comparison_report(path, task, result, entries, rows, listed, rules.tune)
            folder.write("result.json", result)
    console.table(*table_of(task, rows))
    console.say(result["verdict"])
    where = f"The report is {path / REPORT_FILE}" if reported else f"The runs are in {path}"
    console.note(f"The comparison took {duration(time.monotonic() - started)}. {where}")
    return Result(path, result)


def _result(parts: Parts, entries: list[Entry], rows: list[Row], seeds: int) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "verdict": verdict(parts.task, entries),
        "score": parts.task.score,
        "seeds": seeds,
        "samples": {"val": len(entries[0].trials[0].student)},
        "findings": list(parts.data.findings),
        "rows": [row.to_record() for row in rows],
        "baselines": {e.baseline.name: {"chosen": e.baseline.setting, "tried": e.baseline.tried} for e in entries},
        "tuned": {e.name: {"chosen": e.setting, "tried": e.tried} for e in entries if e.tried},
        "hardware": parts.hardware.describe(),
    }


def _experiment(
    stack: ExitStack, console: Console, name: str, recipe: Recipe, seeds: int, rules: _Rules, **options: Any
) -> Experiment:
    hardware = hardware_for(recipe)
    stack.enter_context(hardware.in_use())
    parts, plan, provenance = stack.enter_context(built(recipe, hardware, console, began=options["first_format"]))
    experiment = Experiment(name, parts, plan, provenance, seeds, tunes=rules.tune, **options)
    with in_file(recipe.source), explained():
        experiment.check(has_rival=bool(rules.against))
    return experiment


def _earlier_entries(
    folder: Path, record: dict[str, Any] | None, recipes: dict[str, Recipe], task: Task
) -> dict[str, tuple[Entry, str] | None]:
    """Of the other recipes that have finished runs in the folder."""
    others = (name for name in (record or {}).get("recipes", ()) if name not in recipes)
    return {name: kept_entry(folder, name, task) for name in others if (folder / name / "seed-0/result.json").exists()}


def _refuse_other_validation(validations: dict[str, str]) -> None:
    first, *others = validations
    if other := next((name for name in others if validations[name] != validations[first]), None):
        advice = "Give all recipes the same [data], and list in `trained_before` the runs that any starts from."
        raise UserError(f"{other} is validated on other samples than {first}. {advice}", "data")


def _record(
    folder: RunFolder,
    experiments: list[Experiment],
    tables: dict[str, Any],
    contents: dict[str, Any],
    named: list[str],
    rules: _Rules,
) -> dict[str, Any]:
    """Recipes and seeds may be added to a comparison, but one that has begun can't change."""
    before = folder.read("comparison.json") or {"recipes": {}, "contents": {}}
    for name in tables.keys() & before["recipes"].keys():
        with in_file(name):
            refuse_changed_recipe(as_resolved_today(before["recipes"][name]), tables[name])
            refuse_changed_contents(before["contents"][name], contents[name])
    record_as_own(code for each in experiments for code in each.provenance.all_code(each.plan.recipe))
    record = {
        "first_format": experiments[0].first_format,
        "seeds": experiments[0].seeds,
        "compared": named,
        "rules": asdict(rules),
        "recipes": before["recipes"] | tables,
        "contents": before["contents"] | contents,
        "baselines": {each.name: rules.against or each.baseline_folder(folder.path) for each in experiments}
        | before.get("baselines", {}),
    }
    folder.write("comparison.json", record)
    return record


def _entries(
    experiments: list[Experiment], earlier: list[Entry], folder: Path, places: dict[str, str], against: str
) -> list[Entry]:
    """`places` names each recipe's baseline's folder."""
    is_shared = len({places[each.name] for each in experiments} | {places[each.name] for each in earlier}) == 1
    for experiment in experiments:  # all first: a teacher can turn out to be a mistake
        with in_file(experiment.plan.recipe.source):
            experiment.fit_teacher()
    baselines: dict[str, Baseline] = {}
    entries = list(earlier)
    if against:
        baselines[against] = next(each for each in experiments if each.name == against).as_baseline(folder / against)
    for experiment in sorted((each for each in experiments if each.name != against), key=lambda each: -each.seeds):
        if (place := places[experiment.name]) not in baselines:
            baselines[place] = experiment.baseline(_baseline_name(experiment.name, is_shared), folder / place)
        entries.append(experiment.entry(baselines[place], folder / experiment.name))
        keep(entries[-1], folder, experiment.validation)
    for entry in earlier:  # each baseline stands once, with the most seeds that it has
        known = baselines.get(places[entry.name])
        if not known or len(entry.baseline.trials) > len(known.trials):
            baselines[places[entry.name]] = replace(
                entry.baseline, name=against or _baseline_name(entry.name, is_shared)
            )
    return [replace(entry, baseline=baselines[places[entry.name]]) for entry in entries]


def _baseline_name(recipe: str, is_shared: bool) -> str:
    return "baseline" if is_shared else f"baseline of {recipe}"
