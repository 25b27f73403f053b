"""What the user asks of a search."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveFloat

from kdforge.recipe.options import plain
from kdforge.recipe.resolve import Resolver
from kdforge.recipe.schema import Export, Recipe, Table
from kdforge.recipe.source import Overrides, read_source
from kdforge.runtime.files import PathLike

MINUTES = 30.0
_SETTABLE = ("data", "augment", "train", "evaluator", "plugins", "seed", "report_samples", "trained_before")
_CHOSEN = ("train.epochs", "train.max_steps", "train.eval_every", "train.select", "train.patience")
_ANY_DROP = 100.0


@dataclass(frozen=True, kw_only=True)
class Request:
    latency: PositiveFloat | None = None
    size: PositiveFloat | None = None
    threads: Annotated[int | None, Field(ge=1, le=1024)] = None
    int8: bool = False
    minutes: Annotated[float, Field(gt=0, le=1e6)] = MINUTES
    teacher: tuple[str, ...] = ()
    student: tuple[str, ...] = ()

    def excess(self, latency_ms: float, size: int) -> tuple[float, float]:
        """A file's latency and bytes, each as a multiple of its limit."""
        return latency_ms / (self.latency or float("inf")), size / 1e6 / (self.size or float("inf"))

    def export(self, int8: bool) -> Export:
        """An int8 file raced as one, so whatever it loses has been counted."""
        return Export(int8=int8, threads=self.threads, max_drop=_ANY_DROP if int8 else Export.max_drop)


def shared_tables(
    tables: Table, data: PathLike | None, overrides: Overrides, task: str | None = None
) -> tuple[Table, Recipe]:
    """The user's keys for every recipe, with absolute paths, and the recipe with no models that they make."""
    resolver = Resolver(source := read_source(tables, overrides))
    source.name = ""
    for key in sorted(source.overridden):
        if key.partition(".")[0] not in _SETTABLE or key in _CHOSEN:
            resolver.problems.add(key, "is for the search to choose. Change it afterwards, in the winner's recipe.")
    if data is None and not source.tables.get("data"):
        resolver.problems.add("", "name the data: a folder or a file, or a data set with --set data.use=NAME.")
    resolver.problems.raise_any()
    recipe = resolver.recipe(data, scoring=True, task=task)
    resolved = recipe.data.to_table()
    located = {key: plain(getattr(recipe, key)) for key in ("plugins", "trained_before")}
    return source.tables | located | {"data": {key: resolved[key] for key in source.tables["data"]}}, recipe
