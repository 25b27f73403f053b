"""The recipes that commands work from: the user's, a run's own, and those derived from them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from kdforge.errors import dotted, in_file
from kdforge.recipe.options import validate
from kdforge.recipe.resolve import Resolver
from kdforge.recipe.schema import Part, Recipe, Stage, Table, Term, Train
from kdforge.recipe.source import Overrides, RecipeLike, Source, read_source
from kdforge.registry.registry import Registry


def load_recipe(recipe: RecipeLike, data: str | os.PathLike[str] | None = None, overrides: Overrides = ()) -> Recipe:
    source = read_source(recipe, overrides)
    with in_file(source.name):
        return Resolver(source).recipe(data)


def as_resolved_today(tables: Table) -> Table:
    """A run's recorded recipe, with the defaults of any keys that have been added since."""
    return Resolver(read_source(tables), paths_must_exist=False).recipe(None).to_table()


def load_scoring_recipe(tables: Table, name: str, data: str | os.PathLike[str] | None) -> tuple[Recipe, bool]:
    """A finished run's data and evaluators, with no teacher and no stages, and whether `data` is new to the run."""
    source = Source(
        name, {key: tables[key] for key in ("plugins", "data", "augment", "evaluator") if key in tables}, Path.cwd()
    )
    source.set("report", False)
    is_new = data is not None and os.path.abspath(data) != tables["data"].get("path")  # noqa: PTH100
    with in_file(name):
        return replace(
            Resolver(source, paths_must_exist=False).recipe(data if is_new else None, scoring=True), stages=[]
        ), is_new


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
