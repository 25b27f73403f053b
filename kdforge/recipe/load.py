"""The recipes that commands work from: the user's, a run's own, and those derived from them."""

import copy
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from kdforge.recipe.options import validate
from kdforge.recipe.resolve import Resolver
from kdforge.recipe.schema import Part, Recipe, Stage, Table, Term, Train
from kdforge.recipe.source import Overrides, RecipeLike, Source, read_source
from kdforge.registry.registry import Registry
from kdforge.runtime.errors import dotted, in_file
from kdforge.user_code.trust import named_by_a_folder


def load_recipe(recipe: RecipeLike, data: str | os.PathLike[str] | None = None, overrides: Overrides = ()) -> Recipe:
    source = read_source(recipe, overrides)
    with in_file(source.name):
        return Resolver(source).recipe(data)


def as_resolved_today(tables: Table) -> Table:
    """A run's recorded recipe, with the defaults of any keys that have been added since."""
    with named_by_a_folder(trust_code=False):
        return Resolver(read_source(tables), paths_must_exist=False).recipe(None).to_table()


def load_scoring_recipe(tables: Table, name: str, data: str | os.PathLike[str] | None) -> Recipe:
    """A finished run's data and evaluators, with no teacher and no stages. Its plugin files run only if need be."""
    installed = Registry()
    wanted = [("dataset", tables["data"]), *(("evaluator", each) for each in tables.get("evaluator", {}).values())]
    needs_plugins = not all(table["use"] in installed.names(kind) for kind, table in wanted)
    keys = ["data", "augment", "evaluator", *["plugins"] * needs_plugins]
    source = Source(name, copy.deepcopy({key: tables[key] for key in keys if key in tables}), Path.cwd())
    source.set("report", False)
    is_elsewhere = data is not None and os.path.abspath(data) != tables["data"].get("path")  # noqa: PTH100
    with in_file(name):
        recipe = Resolver(source, paths_must_exist=False).recipe(data if is_elsewhere else None, scoring=True)
    return replace(recipe, stages=[])


def supervised_term(recipe: Recipe, options: Table) -> Term:
    """The task's loss on the labels alone."""
    task: Any = recipe.task.factory
    name = task.baseline_loss
    factory = Registry(recipe.plugins).find("loss", name).load()
    return Term(name, Part(dotted("loss", name), name, factory, validate(factory, options)), 1.0)


def baseline_stage(recipe: Recipe, settings: Table) -> Stage:
    """A stage that trains on the labels alone, with these `[train]` keys and the run's own memory settings."""
    run = recipe.stages[0].train
    inherited = {"micro_batch": run.micro_batch, "checkpoint_seconds": run.checkpoint_seconds}
    return Stage(Train(**validate(Train, inherited | settings)), [supervised_term(recipe, {})])
