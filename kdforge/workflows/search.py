"""The best small model within a budget: time the students, screen the teachers, race, and train the winner."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kdforge.api.candidates import CandidateContext
from kdforge.api.data import Dataset
from kdforge.artifacts.folder import RunFolder
from kdforge.artifacts.provenance import Provenance
from kdforge.artifacts.report.page import REPORT_FILE
from kdforge.artifacts.student import load_student
from kdforge.artifacts.trained import students_named_in
from kdforge.data.unseen import leave_out, seen_rows
from kdforge.engine.scores import Difference, paired_difference
from kdforge.recipe.options import plain, validate
from kdforge.recipe.schema import Recipe, Table
from kdforge.recipe.source import Overrides
from kdforge.registry.registry import Registry
from kdforge.runtime.console import Console, UnrepeatingConsole, duration
from kdforge.runtime.errors import Interrupted, UserError
from kdforge.runtime.extras import require
from kdforge.runtime.files import PathLike, digest
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.records import FORMAT
from kdforge.runtime.signals import signals_raised
from kdforge.user_code.trust import record_as_own
from kdforge.workflows.build import open_data
from kdforge.workflows.failures import explained, resumable
from kdforge.workflows.fixes import with_fixes
from kdforge.workflows.screening import Screen
from kdforge.workflows.searching.field import Field, field_of, scored_against
from kdforge.workflows.searching.final import BEST, keep_best_so_far, train_winner
from kdforge.workflows.searching.journal import Journal
from kdforge.workflows.searching.offers import Offers, offers_for
from kdforge.workflows.searching.outcome import Outcome, teachers_panel
from kdforge.workflows.searching.race import Race
from kdforge.workflows.searching.request import MINUTES, Request, shared_tables
from kdforge.workflows.searching.setting import Setting
from kdforge.workflows.start import Result

_LEAST_LABELLED = 10


def search(
    data: PathLike | None = None,
    *,
    task: str | None = None,
    latency: float | None = None,
    size: float | None = None,
    threads: int | None = None,
    int8: bool = False,
    minutes: float = MINUTES,
    teacher: str | Sequence[str] = (),
    student: str | Sequence[str] = (),
    set: Overrides = (),
    out: PathLike | None = None,
    quiet: bool = False,
) -> Result:
    """Find and train the best model within a budget, as `kdforge search` does. The same call continues.

    `latency` is in ms, and `size` in MB. The winner is the run `best` in the result's folder.
    """
    keys: dict[str, Any] = {"latency": latency, "size": size, "threads": threads, "int8": int8, "minutes": minutes}
    for role, names in (("teacher", teacher), ("student", student)):
        keys[role] = [names] if isinstance(names, str) else list(names)
    return continue_search({"request": keys, "tables": {}, "task": task}, out, data, set, quiet)


def continue_search(
    record: dict[str, Any], out: PathLike | None, data: PathLike | None, overrides: Overrides, quiet: bool
) -> Result:
    """`record` has the `request` and the `tables` that a journal holds."""
    started, console = time.monotonic(), UnrepeatingConsole(quiet)
    if "LOCAL_RANK" in os.environ:
        raise UserError("a search runs in one process. Start it with no launcher.")
    request = Request(**validate(Request, record["request"]))
    for module in ("onnxscript", "onnxruntime"):
        require(module, "export", key="")
    provenance = Provenance()

    def opened(settings: Overrides) -> tuple[Table, Recipe, Dataset]:
        tables, recipe = shared_tables(record["tables"], data, settings, record.get("task"))
        return tables, recipe, _labelled_data(recipe, provenance, console)

    with ExitStack() as stack:
        stack.enter_context(signals_raised())
        tables, recipe, dataset = with_fixes(opened, overrides, console)
        hardware = Hardware(recipe.stages[0].train.precision, workers=0)
        task = recipe.task.build(dataset.facts)
        context = CandidateContext(
            recipe.task.use, dataset, hardware.describe(), [name.removeprefix("+") for name in request.teacher]
        )
        offers = offers_for(request, task, context, Registry(recipe.plugins))
        if earlier := _earlier_runs(offers):  # what they trained on decides the holdout, for every recipe alike
            tables["trained_before"] = list(dict.fromkeys([*tables["trained_before"], *earlier]))
            tables, recipe = shared_tables(tables, None, ())
            dataset = _labelled_data(recipe, provenance, console)
        path = Path(out or _default_folder(request, tables, dataset))
        folder = stack.enter_context(RunFolder.claim(path, hardware, resume=True, kind="search"))
        journal = Journal(folder, request, tables, dataset.contents(), started)
        if not (result := folder.read("result.json")):
            record_as_own(recipe.plugin_code)
            models = [*offers.students, *offers.teachers]
            screen = stack.enter_context(
                Screen.open(task, dataset, models, hardware.precision, console, recipe.plugins)
            )
            stack.enter_context(journal.keeping_time())
            setting = Setting(request, tables, recipe, task, dataset, hardware, journal, console)
            with explained():
                field = journal.once("field", Field, lambda: field_of(setting, offers, screen))
            with resumable(path), explained(), scored_against(setting, field):
                result = {"format": FORMAT} | _race_and_train(setting, field, provenance, quiet).record()
                folder.write("result.json", result)
    _show(result, path, console)
    return Result(path, result)


def _race_and_train(setting: Setting, field: Field, provenance: Provenance, quiet: bool) -> Outcome:
    race, teachers = Race(setting, field), teachers_panel(field)
    setting.console.table(teachers.header, teachers.rows)
    if not field.teacher:
        setting.console.warn("no teacher is available and quick enough, so the students train on the labels alone.")
    try:
        winner = race.run()
        train_winner(setting, field, winner, quiet)
        outcome = Outcome(setting, field, race.trials, winner, _gain(setting, race, provenance), is_finished=True)
    except Interrupted:
        if race.trials:
            setting.console.note("Keeping the best so far. Ctrl-C again skips that.")
            keep_best_so_far(setting, race.leader())
            outcome = Outcome(setting, field, race.trials, race.leader(), None, is_finished=False)
            outcome.write_report()
            setting.console.say(f"{outcome.verdict} It is in {setting.journal.path / BEST}")
        raise
    outcome.write_report()
    table = outcome.race_panel()
    setting.console.table(table.header, table.rows)
    return outcome


def _gain(setting: Setting, race: Race, provenance: Provenance) -> Difference | None:
    """Of the winning student's two short runs, taught and alone, on the validation set. It decides nothing."""
    taught, alone = race.finalists()
    if not (taught and alone):
        return None
    setting.announce("Scoring the short runs with and without the teacher")
    data, path, quiet = setting.data, setting.journal.path, Console(quiet=True)
    if provenance.inherited:
        form = load_student(path / BEST, quiet)[0].input_form
        leave_out(data, seen_rows(data.val, provenance.inherited, form), "an earlier run", quiet)
    scores = ([setting.scores_of(path / each.folder, each.entrant.int8, data)] for each in (taught, alone))
    return paired_difference(setting.task, *scores)


def _labelled_data(recipe: Recipe, provenance: Provenance, console: Console) -> Dataset:
    data, _ = open_data(recipe, provenance, console, FORMAT)
    lacks_labels = data.train.labelled.sum() < _LEAST_LABELLED or data.val.labelled.sum() < 2
    if lacks_labels and not recipe.task.build(data.facts).imitates:
        need = f"a search needs {_LEAST_LABELLED} or more labelled training samples to choose by, and some to score on"
        raise UserError(f"{need}. With none, use `kdforge init --classes`.", "data")
    return data


def _earlier_runs(offers: Offers) -> list[str]:
    tables = {"teacher": [each.table for each in offers.teachers], "student": [each.table for each in offers.students]}
    return list(map(str, students_named_in(tables)))


def _default_folder(request: Request, tables: Table, data: Dataset) -> str:
    """Named by what is asked, so that the same command finds it again."""
    key = digest(json.dumps([plain(request), tables, data.contents()], sort_keys=True))
    return f"runs/search-{Path(tables['data'].get('path', tables['data']['use'])).stem}-{key[:8]}"


def _show(result: dict[str, Any], path: Path, console: Console) -> None:
    for sentence in (result["verdict"], *result["findings"]):
        console.say(sentence)
    console.say(f"The file is {path / result['file']['path']}, and {path / BEST / 'recipe.toml'} repeats it.")
    console.note(f"The search took {duration(result['seconds'])}. The report is {path / REPORT_FILE}")
