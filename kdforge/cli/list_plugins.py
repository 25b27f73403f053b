"""`kdforge list-plugins`."""

import inspect
import json
from collections.abc import Callable
from typing import Any

from kdforge.registry.hooks import HOOK_OF_KIND
from kdforge.registry.registry import Entry, Registry
from kdforge.runtime.console import Console
from kdforge.runtime.errors import Problems, UserError, suggest


def main(name: str | None, as_json: bool) -> None:
    registry, console = Registry(), Console()
    entries = sorted(registry.entries, key=lambda entry: list(HOOK_OF_KIND).index(entry.kind))
    for package, why in registry.broken.items():
        console.warn(f"the plugin {package} failed to load ({why}).")
    if name is not None and name not in (names := {entry.name for entry in entries}):
        raise UserError(f'no plugin has a part named "{name}". {suggest(name, names)}')
    entries = [entry for entry in entries if name in (None, entry.name)]
    rows = [{"kind": e.kind, "name": e.name, "package": e.package, "summary": e.summary()} for e in entries]
    if name is not None:
        rows = [row | details_of(entry) for row, entry in zip(rows, entries, strict=True)]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif name is None:
        console.table(["kind", "name", "package", "summary"], (list(row.values()) for row in rows))
    else:
        for row in rows:
            _show(console, row)
    problems = Problems()
    for entry in entries:
        with problems.under():
            registry.find(entry.kind, entry.name)
    problems.raise_any()


def _show(console: Console, row: dict[str, Any]) -> None:
    console.say(f"{row['kind']} {row['name']}, from {row['package']}\n\n{row['description']}")
    console.table(["option", "takes", "default", ""], (option_cells(option) for option in row["options"]))


def option_cells(option: dict[str, Any]) -> list[str]:
    default = option.get("default")
    shown = "required" if option["required"] else "unset" if default is None else json.dumps(default)
    return [option["name"], option["type"], shown, option["description"]]


def details_of(entry: Entry) -> dict[str, Any]:
    """This imports the part, and so perhaps torch."""
    from kdforge.api.loss import traits_of

    factory = entry.load()
    options = options_table(factory)
    if entry.kind == "loss":
        weight = traits_of(factory).default_weight({option["name"]: option.get("default") for option in options})
        options.insert(
            0,
            {
                "name": "weight",
                "type": 'number, "auto" or table',
                "required": False,
                "default": weight,
                "description": "",
            },
        )
    return {"description": inspect.getdoc(factory) or "", "options": options}


def options_table(factory: Callable[..., Any], prefix: str = "") -> list[dict[str, Any]]:
    """A row for each option. A table of options, such as `augment`, gives a row for each of its own."""
    from dataclasses import is_dataclass

    from kdforge.recipe.options import description_of, options_of, plain, type_in_words

    rows = []
    for name, option in options_of(factory).items():
        if is_dataclass(option.default):
            rows += options_table(type(option.default), f"{prefix}{name}.")
            continue
        required = option.default is option.empty
        row = {"name": prefix + name, "type": type_in_words(option.annotation), "required": required}
        rows.append(
            row | ({} if required else {"default": plain(option.default)}) | {"description": description_of(option)}
        )
    return rows
