"""Which data set reads a path: the one that explains what is there."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kdforge.recipe.options import options_of, validate
from kdforge.recipe.source import Source
from kdforge.registry.registry import Registry
from kdforge.runtime.errors import UserError, suggest

if TYPE_CHECKING:
    from kdforge.api.data import Reading


def recognise(
    registry: Registry, path: Path, tasks: Collection[str], options: Mapping[str, Any], source: Source | None = None
) -> str:
    """Of the readings that fit best, the one that leaves nothing unexplained. `options` come from `source`.

    It is for one of the `tasks`, if any are given.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist.", "path")
    datasets = _datasets(registry)
    valid = {name: _valid(each, options, source) for name, each in datasets.items()}
    readings = {
        name: each.reading(path, valid[name])
        for name, each in datasets.items()
        if each.task in tasks or each.task_with(valid[name]) in tasks or not (tasks or each.needs_asking)
    }
    if not (fit := max((reading.fit for reading in readings.values()), default=0)):
        raise UserError(f"{path} has no layout that a data set recognises. Tried: {', '.join(readings)}.", "path")
    best = {name: reading for name, reading in readings.items() if reading.fit == fit}
    explaining = [name for name, reading in best.items() if not reading.unexplained]
    if explaining and sum(bool(best[name].makes) for name in explaining) < 2:
        return explaining[0]
    if options.get("use") in best:  # of a recipe that is given other data
        return options["use"]
    found = "can be read in more than one way" if explaining else "holds files that no data set can explain"
    raise UserError(f"{path} {found}. Choose here:{''.join(_line(name, best[name]) for name in best)}", "use")


def tasks_named(registry: Registry, name: str) -> list[str]:
    """That of this name, and those for each kind of sample, whose names end in it."""
    known = list(dict.fromkeys(each.task for each in _datasets(registry).values()))
    if found := [task for task in known if f"_{task}".endswith(f"_{name}")]:
        return found
    raise UserError(f'no data set is for "{name}". {suggest(name, known)}'.strip(), "--task")


def recognise_object(registry: Registry, given: object) -> str:
    """A later plugin's data set comes before the built-in ones."""
    for name, dataset in reversed(_datasets(registry).items()):
        if dataset.takes(given):
            return name
    raise UserError(f"no data set reads this {type(given).__name__}.", "data")


def _datasets(registry: Registry) -> dict[str, Any]:
    datasets = {}
    for name in registry.names("dataset"):
        with suppress(UserError):  # a broken plugin stops only the recipes that name it
            datasets[name] = registry.find("dataset", name).load()
    return datasets


def _valid(dataset: Any, options: Mapping[str, Any], source: Source | None) -> dict[str, Any]:
    """A key that is wrong is reported once the data set is known."""
    valid, known = dict[str, Any](), frozenset(options_of(dataset))
    for key in known & options.keys():
        with suppress(UserError):
            valid |= validate(dataset, {key: options[key]}, skip=known - {key})
    paths = {key: value for key, value in valid.items() if isinstance(value, Path)}
    return valid | {key: source.locate(f"data.{key}", path) for key, path in paths.items() if source}


def _line(name: str, reading: Reading) -> str:
    left = f", and doesn't read {', '.join(reading.unexplained[:5])}" if reading.unexplained else ""
    return f'\n  use = "{name}" takes {reading.makes or "it as it is"}{left}'
