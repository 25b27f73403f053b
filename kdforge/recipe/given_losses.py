"""Losses as Python lists them, turned into a recipe's `[loss]` tables."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from kdforge.recipe.schema import Table
from kdforge.runtime.errors import UserError

Loss = Callable[..., Any]
Losses = str | Loss | Iterable[str | Loss | Mapping[str, Any]] | Mapping[str, Any]


def loss_tables(losses: Losses) -> tuple[Table, dict[str, Loss]]:
    """Also the functions and classes among them, by the names that the tables use."""
    tables, own = Table(), dict[str, Loss]()
    for stem, table in _named(losses):
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        name = next(name for name in names if name not in tables)
        tables[name] = {"use": stem} | table
        if callable(loss := tables[name]["use"]):
            own[f"own {name}"], tables[name]["use"] = _checked(loss, name), f"own {name}"
    return tables, own


def _named(losses: Any) -> Iterator[tuple[str, Table]]:
    if isinstance(losses, str) or callable(losses):
        yield _name_of(losses), {"use": losses}
    elif isinstance(losses, Mapping) and "use" in losses:
        yield _name_of(losses["use"]), dict(losses)
    elif isinstance(losses, Mapping):
        for key, value in losses.items():
            table = value if isinstance(value, Mapping) else {"use" if callable(value) else "weight": value}
            yield _name_of(key), {"use": key, **table}
    elif isinstance(losses, Iterable):
        yield from (pair for each in losses for pair in _named(each))
    else:
        raise UserError(f"takes names, dicts of options and functions, not {losses!r:.60}.", "losses")


def _name_of(loss: Any) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__).strip("<>")


def _checked(loss: Loss, name: str) -> Loss:
    if inspect.isclass(loss):
        return loss
    if next(getattr(loss, "parameters", lambda: iter(()))(), None) is not None:
        raise UserError("has parameters, so give its class, which kdforge builds and trains.", f"loss.{name}")
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(None, None, None)
    except TypeError:
        raise UserError("should take (student, teacher, targets): both models' `Outputs`.", f"loss.{name}") from None
    return loss
