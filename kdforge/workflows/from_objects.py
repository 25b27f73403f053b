"""`kdforge.distill`: writes the recipe for objects in memory, and runs it as any other."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from kdforge.api.data import DataContext, Dataset
from kdforge.api.given import Offer
from kdforge.api.task import DefaultsContext, Task
from kdforge.recipe.given_losses import Losses, loss_tables
from kdforge.recipe.recognise import recognise_object
from kdforge.recipe.resolve import Resolver
from kdforge.recipe.schema import Table
from kdforge.recipe.source import Overrides, read_source, settings_of
from kdforge.registry.registry import Registry
from kdforge.runtime.console import Console, UnrepeatingConsole, duration
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import PathLike
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.isolation import caller_left_alone
from kdforge.workflows.export import export
from kdforge.workflows.fixes import with_fixes
from kdforge.workflows.predict import Predictor
from kdforge.workflows.start import Result, start
from kdforge.workflows.summary import show_metrics

Model = nn.Module | str | PathLike | Mapping[str, Any]


@dataclass(frozen=True, repr=False)
class Distilled(Result):
    """`student` is the trained module, in evaluation mode. With no `out`, `folder` lasts as long as this does."""

    student: nn.Module
    _predictor: Predictor
    _offer: Offer
    _scratch: object = field(compare=False)

    def predict(self, items: Any, **options: Any) -> list[dict[str, Any]]:
        """As `kdforge.load(folder).predict`, which prepares samples as the run did."""
        return self._predictor.predict(items, **options)

    def export(self, out: PathLike | None = None, **options: Any) -> Path:
        """As `kdforge.export`, with the data in memory to check the file on."""
        if out is None and self._scratch:
            raise UserError("name the file, since this run has no lasting folder.", "out")
        with caller_left_alone(), self._offer.made():
            return export(self.folder, out=out, **options)

    def __repr__(self) -> str:
        return f"Distilled({', '.join(f'{name}={value:.4g}' for name, value in self.metrics.items())})"


def distill(
    teacher: Model | None,
    student: Model,
    train_set: Any,
    val_set: Any = None,
    *,
    epochs: int = 10,
    losses: Losses | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    classes: Sequence[str] | None = None,
    set: Overrides = (),
    out: PathLike | None = None,
    resume: bool = False,
    quiet: bool = False,
) -> Distilled:
    """Distil a teacher into a copy of the student. Nothing that is passed in is changed.

    A model is a module, a name, an earlier run's folder, or a recipe's table. Data is a torch `Dataset`, a Hugging
    Face data set, `(inputs, labels)`, or a path; with no `val_set`, a part of it is held out. `losses` are names, dicts
    of options, or functions of `(student, teacher, targets)`. `classes` names whole-number labels. `set` changes any
    key of the recipe, as for `run`, and what is left unsaid is as `init` would write it.
    """
    if resume and out is None:
        raise UserError("needs `out`, the folder to continue.", "resume")
    if not isinstance(epochs, int) or epochs < 1:
        raise UserError(f"should be a whole number of 1 or more, not {epochs!r}.", "epochs")
    models = {role: model for role, model in (("teacher", teacher), ("student", student)) if model is not None}
    terms, own_losses = (None, {}) if losses is None else loss_tables(losses)
    objects = {"train": train_set, "val": val_set, **models}
    offer = Offer({role: each for role, each in objects.items() if each is not None}, own_losses)
    keys = {"train.batch_size": batch_size, "train.lr": lr, "data.class_order": classes and list(classes)}
    settings = {key: value for key, value in keys.items() if value is not None} | settings_of(set)
    console = UnrepeatingConsole(quiet)
    scratch = None if out else tempfile.TemporaryDirectory(prefix="kdforge-")
    with caller_left_alone(), offer.made():
        task, data, data_table = with_fixes(partial(_open, _data_table(train_set, val_set), console), settings, console)
        tables = _tables(task, data, models, epochs, terms, console)
        tables["data"] = tables.get("data", {}) | data_table
        folder = Path(scratch.name, "run") if scratch else Path(out or "")
        where = {"out": folder, "resume": resume, "summary": False, "quiet": quiet, "console": console}
        record = start(1, recipe=tables, overrides=settings, **where).record
        predictor = Predictor(folder, Console(quiet=True), trust_code=False)
        trained = predictor.student.plain().eval()
    _show(record, console, None if scratch else folder)
    home = next(student.parameters()).device if isinstance(student, nn.Module) else "cpu"
    return Distilled(folder.absolute(), record, trained.to(home), predictor, offer, scratch)


def _data_table(train_set: Any, val_set: Any) -> Table:
    if not isinstance(train_set, str | os.PathLike):
        return {"use": recognise_object(Registry(), train_set)}
    if not isinstance(val_set, str | os.PathLike | None):
        raise UserError("should be a path too, since the training set is one.", "val_set")
    return {"path": os.fspath(train_set)} | ({"val_path": os.fspath(val_set)} if val_set else {})


def _open(table: Table, console: Console, settings: dict[str, Any]) -> tuple[Task, Dataset, Table]:
    resolver = Resolver(read_source({"data": table}, {k: v for k, v in settings.items() if _is_about_data(k)}))
    resolver.head()
    task = resolver.task(part := resolver.data(None))
    resolver.problems.raise_any()
    data = part.build(DataContext(console))
    return task.build(data.facts), data, resolver.source.tables["data"]


def _is_about_data(key: str) -> bool:
    return key.partition(".")[0] in ("data", "plugins")


def _tables(
    task: Task, data: Dataset, models: dict[str, Any], epochs: int, terms: Table | None, console: Console
) -> Table:
    for role, model in models.items():
        if not isinstance(model, nn.Module | str | os.PathLike | Mapping):
            raise UserError(f"should be an nn.Module, a name or a table, not a {type(model).__name__}.", role)
    written = {role: dict(model) for role, model in models.items() if isinstance(model, Mapping)}
    others: Any = {role: each if isinstance(each, nn.Module) else str(each) for role, each in models.items()}
    others = {role: each for role, each in others.items() if role not in written}
    tables = task.defaults(DefaultsContext(data, Hardware("auto").describe(), epochs, others, console))
    tables |= {role: tables.get(role, {}) | table for role, table in written.items()}
    if "teacher" not in models:
        tables.pop("teacher", None)
        tables.get("augment", {}).pop("views", None)  # they repeat only for a teacher's sake
        tables["loss"] = {task.baseline_loss: task.baseline_options()}
    elif terms is not None:
        tables["teacher"]["audition"] = 0  # it chooses among the default losses
    return tables if terms is None else tables | {"loss": terms}


def _show(record: dict[str, Any], console: Console, folder: Path | None) -> None:
    show_metrics(console, {role: {"model": name} for role, name in record["models"].items()}, record["metrics"])
    measured = f"Measured on {record['samples']['val']:,} validation samples."
    console.say(f"{measured} The run took {duration(record['timings']['total'])}.")
    for sentence in (record["audition"].get("finding"), *record["findings"]):
        if sentence:
            console.say(sentence)
    console.say("The trained module is the result's `student`." + f" The run is in {folder}" * bool(folder))
