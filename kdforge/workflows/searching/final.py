"""The winner's real run, on all the samples and for the time that is left."""

import math
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from kdforge.engine.evaluation import Evaluation
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.engine.preparation import prepare_inputs
from kdforge.recipe.load import load_recipe
from kdforge.recipe.options import plain
from kdforge.recipe.schema import Table
from kdforge.runtime.records import read_json
from kdforge.teacher.store import why_not_stored
from kdforge.workflows.build import built
from kdforge.workflows.export import export
from kdforge.workflows.fit_teacher import fit_teacher
from kdforge.workflows.searching.field import Field, closing_seconds
from kdforge.workflows.searching.race import Trial
from kdforge.workflows.searching.setting import Setting, lasting
from kdforge.workflows.start import start

BEST = "best"
_MARGIN = 0.02  # of the time, for starting Python and for a machine that slows
_VIEWS_SHARE = 0.35  # of the time that is left, for the teacher's further views
_LEAST_EPOCHS_A_VIEW = 3


def train_winner(setting: Setting, field: Field, winner: Trial, quiet: bool) -> None:
    """Leaves it in `best`. Until it has ended, that holds the best so far, if the search was ever stopped."""
    best, place = setting.journal.path / BEST, setting.journal.path / "unfinished" / BEST
    tables = setting.journal.once("winner", dict[str, Any], lambda: _tables(setting, field, winner))
    # The data may have moved since, and the memory settings changed.
    tables |= {key: tables[key] | setting.tables.get(key, {}) for key in ("data", "train")}
    if (record := read_json(best / "run.json")) and "tuning" not in record["recipe"]:
        return
    setting.announce(
        f"Training {winner.entrant.title}, on {winner.training}, for {tables['train'].get('max_steps', 0):,} steps"
    )
    start(1, recipe=tables, out=place, resume=True, quiet=quiet, summary=False)
    _make_best(place, best)


def keep_best_so_far(setting: Setting, leader: Trial) -> None:
    """A copy of its trial, with a checked file."""
    best, draft = setting.journal.path / BEST, setting.journal.path / "unfinished" / "so-far"
    trial, held = setting.journal.path / leader.folder, read_json(best / "run.json")
    if held and ("tuning" not in held["recipe"] or held == read_json(trial / "run.json")):
        return
    shutil.rmtree(draft, ignore_errors=True)
    settings = setting.request.export(leader.entrant.int8)
    export(shutil.copytree(trial, draft), **vars(settings), quiet=True)
    _make_best(draft, best)


def _make_best(run: Path, best: Path) -> None:
    if best.exists():  # the user may have added to it
        aside = (best.with_name("trials") / f"best-when-stopped-{number}" for number in count(1))
        best.rename(next(path for path in aside if not path.exists()))
    run.rename(best)
    if not any(run.parent.iterdir()):
        run.parent.rmdir()


def _tables(setting: Setting, field: Field, winner: Trial) -> Table:
    """The teacher's work comes first, so that the steps can be fitted to the time that it really leaves."""
    journal, teacher = setting.journal, field.teacher if winner.is_taught else None
    tables = setting.tables_of(winner.entrant.student, winner.method, teacher.candidate if teacher else None)
    tables |= {"export": plain(setting.request.export(winner.entrant.int8))}
    tables |= {"most_samples": field.most_samples} if teacher and field.most_samples else {}
    if not winner.steps:
        return tables
    reserve = closing_seconds(setting, winner.entrant, winner.overhead) + _MARGIN * journal.total
    setting.announce(f"Preparing {winner.entrant.title}")
    with built(load_recipe(tables), setting.hardware, setting.console) as (parts, plan, provenance):
        schedule, step_seconds, views = plan.schedule(plan.recipe.stages[0]), winner.step_seconds, 0
        prepare_inputs(parts, plan)
        if teacher:
            fit_teacher(parts, plan, provenance.inherited)
            Evaluation(parts, plan)  # stores its outputs on the validation set
            seconds, epoch_seconds = journal.left - reserve, schedule.order.steps * step_seconds
            epochs = min(schedule.epochs, (1 - _VIEWS_SHARE) * seconds / epoch_seconds)
            most = min(plan.recipe.views or schedule.epochs, math.ceil(epochs / _LEAST_EPOCHS_A_VIEW))
            views = _store_views(parts, plan, max(most, 1), _VIEWS_SHARE * seconds * teacher.speed)
            step_seconds += 0 if views else schedule.order.size / teacher.speed
    steps = min(schedule.steps, max(winner.steps, int((journal.left - reserve) / step_seconds)))
    return lasting(tables, steps, math.ceil(steps / schedule.order.steps), views)


def _store_views(parts: Parts, plan: Plan, most: int, samples: float) -> int:
    """As many views as the store holds, and as cost the teacher at most `samples`. Those stored before are free."""
    outputs, views = plan.teacher_outputs(parts), 0
    while views < most and not why_not_stored(outputs.caches, range(views + 1), parts.teacher.budget_gb):
        samples -= outputs.lacking(views)
        if views and samples < 0:
            break
        views += 1
    outputs.store(range(views), "Teacher on the training set")
    return views
