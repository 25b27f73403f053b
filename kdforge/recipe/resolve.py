"""Validates a recipe against the plugins that it names, and reports all its mistakes at once."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import NonNegativeFloat

from kdforge.api.loss import traits_of
from kdforge.recipe.options import options_of, validate
from kdforge.recipe.recognise import recognise, tasks_named
from kdforge.recipe.schema import Export, Head, Part, Ramp, Recipe, Stage, Table, Teaching, Term, Train, UpTo, Views
from kdforge.recipe.source import Source, refuse_undecodable
from kdforge.registry.registry import Registry
from kdforge.runtime.errors import Problems, dotted, suggest
from kdforge.user_code.importer import watching_imports

_TABLES = ("data", "augment", "teacher", "student", "train", "loss", "evaluator", "export")
_SAME_IN_EVERY_STAGE = ("precision", "workers")


def _weighted(*, weight: NonNegativeFloat | Literal["auto"] | UpTo = 1.0) -> None:
    """The core's key in a loss's table."""


@dataclass
class Resolver:
    """Each method notes what is wrong and returns None, so that the rest of the recipe is still checked."""

    source: Source
    paths_must_exist: bool = True
    problems: Problems = field(default_factory=Problems)
    registry: Registry = field(init=False)

    def recipe(
        self, data_path: str | os.PathLike[str] | None, scoring: bool = False, task: str | None = None
    ) -> Recipe:
        """A recipe for `scoring` names no student: that comes from elsewhere. `task` is as for `data`."""
        tables = self.source.tables
        with watching_imports() as plugin_code:
            head = self.head()
        data = self.data(data_path, task)
        job = self.task(data)
        views = self._values(Views, "augment", _pick(self._table(tables, "augment"), Views))
        teacher_table = self._table(tables, "teacher")
        teaching = self._values(Teaching, "teacher", _pick(teacher_table, Teaching))
        teacher = self.part("teacher", "teacher", teacher_table, taken=Teaching) if "teacher" in tables else None
        student: Any = None if scoring else self.part("student", "student", self._table(tables, "student"))
        stages = self._stages(job.factory.baseline_loss if job else None)
        default_evaluators = job.factory.evaluators if job else ()
        evaluators = self._named("evaluator", "evaluator", tables.get("evaluator", {n: {} for n in default_evaluators}))
        export = None
        if "export" in tables and (values := self._values(Export, "export", self._table(tables, "export"))):
            with self.problems.under("export"):
                export = Export(**values)
        self.problems.raise_any()
        return Recipe(
            source=self.source.name,
            **head,
            task=job,
            data=data,
            views=views["views"],
            teacher=teacher,
            teaching=Teaching(**teaching),
            student=student,
            stages=stages,
            evaluators=evaluators,
            export=export,
            plugin_code=plugin_code,
        )

    def head(self) -> Any:
        """Read the keys above the first table, and load the plugin files among them."""
        known = (*_TABLES, "stage", *options_of(Head))
        for key in self.source.tables:
            if key not in known:
                self.problems.add(key, f"no such key. {suggest(key, known)}")
        head = {}
        for key, default in vars(Head()).items():  # one by one: a bad seed must not hide the plugins
            values = self._values(Head, "", {key: self.source.tables.get(key, default)})
            head[key] = values[key] if values else default
        self.registry = Registry(file for file in head["plugins"] if file.exists())
        for file in head["plugins"]:
            if why := self.registry.broken.get(str(file)):
                self.problems.add("plugins", f"{file} failed to load ({why}).")
        return head

    def data(self, path: str | os.PathLike[str] | None, task: str | None = None) -> Any:
        """`task` is what the user asked for, which chooses among the data sets where the recipe names none."""
        tasks = tasks_named(self.registry, task) if task else ()
        table = self.source.tables["data"] = self._table(self.source.tables, "data")
        if path is not None:
            refuse_undecodable(os.fspath(path))
            self.source.set("data.path", os.fspath(path))
        if isinstance(table.get("path"), str) and (
            "use" not in table or (path is not None and "data.use" not in self.source.overridden)
        ):
            with self.problems.under("data"):
                self._follow_path(table, tasks)
            if "use" not in table:
                return None
        factory: Any = self._factory("dataset", "data", table)
        if factory is None:
            return None
        if tasks and factory.task not in tasks:
            self.problems.add("data.use", f'is for "{factory.task}", and --task asks for "{task}".')
        augment = _omit(self._table(self.source.tables, "augment"), Views)
        option = options_of(factory).get("augment")
        settings = _bare(option.annotation) if option else Views
        values = self._values(settings, "augment", augment, also=("views",))
        part = self.part("dataset", "data", table, skip=frozenset({"augment"}))
        if part and option and values:
            with self.problems.under("augment"):
                part.options["augment"] = settings(**values)
        return part

    def task(self, data: Any) -> Any:
        return data and self.part("task", "data", {"use": data.factory.task_with(data.options)})

    def _follow_path(self, table: Table, tasks: Collection[str]) -> None:
        """Switch to the data set that fits the path, and drop the options that only the old one had."""
        old: Any = self._factory("dataset", "data", table) if "use" in table else None
        path = self.source.locate("data.path", Path(table["path"]))
        table["use"] = recognise(self.registry, path, [old.task] if old else tasks, table, self.source)
        if old:
            stale = options_of(old).keys() - options_of(self.registry.find("dataset", table["use"]).load()).keys()
            for key in (stale | set(old.located_by)) - {"path"}:
                if f"data.{key}" not in self.source.overridden:
                    table.pop(key, None)

    def _stages(self, baseline_loss: str | None) -> list[Any]:
        tables = self.source.tables
        base = self._table(tables, "train")
        base_values = self._values(Train, "train", base)
        has_teacher = "teacher" in tables
        base_losses = tables.get("loss", {} if has_teacher or not baseline_loss else {baseline_loss: {}})
        base_terms = self.terms("loss", base_losses)
        entries = tables.get("stage", [{}])
        if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
            self.problems.add("stage", "write each stage as [[stage]], with double brackets.")
            return []
        stages = []
        for number, entry in enumerate(entries):
            key = dotted("stage", number) if "stage" in tables else ""
            own = {name: value for name, value in entry.items() if name not in ("train", "loss", "transform")}
            own |= self._table(entry, "train", key)
            values = self._values(Train, key, (base if base_values else {}) | own) if own else base_values
            if not entry.get("loss", base_losses) and (has_teacher or baseline_loss):
                self.problems.add(dotted(key, "loss"), "name at least one loss, as a table [loss.NAME].")
            terms = self.terms(dotted(key, "loss"), entry["loss"]) if "loss" in entry else base_terms
            transforms = self._named("transform", dotted(key, "transform"), entry.get("transform", {}))
            if values:
                stages.append(Stage(Train(**values), terms, transforms))
                self._check_train(key or "train", stages[-1].train, stages[0].train)
        return stages

    def _check_train(self, key: str, train: Train, first: Train) -> None:
        for name in _SAME_IN_EVERY_STAGE:
            if getattr(train, name) != getattr(first, name):
                self.problems.add(dotted(key, name), "is the same in every stage. Set it in [train].")
        if (train.schedule == "step") != bool(train.milestones):
            self.problems.add(dotted(key, "milestones"), 'goes with schedule = "step". Set both or neither.')
        if train.patience and not train.select:
            self.problems.add(dotted(key, "patience"), "needs `select`, the metric to watch.")

    def terms(self, key: str, tables: Any) -> list[Any]:
        return [self._term(name, dotted(key, name), table) for name, table in self._subtables(key, tables).items()]

    def _term(self, name: str, key: str, table: Table) -> Term | None:
        ramps = {}
        for option, value in list(table.items()):
            if option == "weight" and isinstance(value, str) and value != "auto":
                self.problems.add(dotted(key, option), f'should be a number, "auto" or a table, not "{value}".')
                del table[option]
            elif isinstance(value, dict) and (value.keys() & {"start", "end"} or _is_ramp_weight(option, value)):
                del table[option]
                if values := self._values(Ramp, dotted(key, option), value):
                    ramps[option] = Ramp(**values)
                    if values["epochs"] and values["epochs"][0] > values["epochs"][1]:
                        self.problems.add(dotted(key, option, "epochs"), "should be [first, last], in that order.")
        part = weighted = None
        for end in ("end", "start"):  # each end must be a value that the option takes
            at_end = table | {option: getattr(ramp, end) for option, ramp in ramps.items()}
            weighted = self._values(_weighted, key, _pick(at_end, _weighted))
            part = self.part("loss", key, at_end, taken=_weighted)
        if not (part and weighted):
            return None
        weight = weighted["weight"] if "weight" in table else traits_of(part.factory).default_weight(part.options)
        return Term(name, part, ramps.pop("weight", weight), ramps)

    def _named(self, kind: str, key: str, tables: Any) -> dict[str, Any]:
        return {name: self.part(kind, dotted(key, name), table) for name, table in self._subtables(key, tables).items()}

    def _subtables(self, key: str, tables: Any) -> dict[str, Table]:
        """The tables `[key.NAME]`, whose `use` defaults to NAME."""
        if not isinstance(tables, dict):
            self.problems.add(key, f"should hold tables, written [{key}.NAME].")
            return {}
        for name, table in tables.items():
            if not isinstance(table, dict):
                self.problems.add(dotted(key, name), f"should be inside a table, written [{key}.NAME].")
        return {name: {"use": name} | table for name, table in tables.items() if isinstance(table, dict)}

    def part(self, kind: str, key: str, table: Table, taken: Any = None, skip: frozenset[str] = frozenset()) -> Any:
        """The part that a table names. `taken` declares the core's own keys in that table."""
        factory = self._factory(kind, key, table)
        if factory is None:
            return None
        also = ("use", *(options_of(taken) if taken else ()))
        own = {name: value for name, value in table.items() if name not in also}
        nested = {
            name: self._nested(kind, dotted(key, name), own.pop(name, None))
            for name, option in options_of(factory).items()
            if _bare(option.annotation) == list[Part]
        }
        values = self._values(factory, key, own, skip | frozenset(nested), also)
        return None if values is None else Part(key, table["use"], factory, values | nested)

    def _nested(self, kind: str, key: str, tables: Any) -> list[Part]:
        if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
            self.problems.add(key, f"should be one or more tables, each written [[{key}]].")
            return []
        parts = [self.part(kind, dotted(key, number), table) for number, table in enumerate(tables)]
        # The outer part's build adds its own table to any mistake.
        return [replace(part, key=".".join(part.key.split(".")[-2:])) for part in parts if part]

    def _factory(self, kind: str, key: str, table: Table) -> Callable[..., Any] | None:
        use = table.get("use")
        if not isinstance(use, str):
            self.problems.add(dotted(key, "use"), f"should name a {kind}. {suggest('', self.registry.names(kind))}")
            return None
        with self.problems.under(key if key.endswith(f".{use}") else dotted(key, "use")):
            return self.registry.find(kind, use).load()
        return None

    def _values(
        self, factory: Any, key: str, table: Table, skip: frozenset[str] = frozenset(), also: tuple[str, ...] = ()
    ) -> Any:
        with self.problems.under(key):
            values = validate(factory, table, skip, also)
            return {name: self._located(dotted(key, name), value) for name, value in values.items()}
        return None

    def _located(self, key: str, value: Any) -> Any:
        if isinstance(value, Path):
            value = self.source.locate(key, value)
            refuse_undecodable(str(value))
            if self.paths_must_exist and not value.exists():
                self.problems.add(key, f"{value} does not exist.")
        elif type(value) in (list, tuple):
            return type(value)(self._located(key, item) for item in value)
        return value

    def _table(self, tables: Table, name: str, parent: str = "") -> Table:
        table = tables.get(name, {})
        if isinstance(table, dict):
            return table
        self.problems.add(dotted(parent, name), f"should be a table, written [{name}].")
        return {}


def _is_ramp_weight(option: str, value: Table) -> bool:
    return option == "weight" and "up_to" not in value


def _bare(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _pick(table: Table, factory: Any) -> Table:
    return {name: value for name, value in table.items() if name in options_of(factory)}


def _omit(table: Table, factory: Any) -> Table:
    return {name: value for name, value in table.items() if name not in options_of(factory)}
