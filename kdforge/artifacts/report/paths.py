"""A report gets passed around, so it doesn't say where things lie on its writer's machine."""

from pathlib import Path
from typing import Any

import tomli_w

from kdforge.recipe.schema import Table


def listing_of(tables: Table) -> str:
    place = tables["data"].get("path")
    return tomli_w.dumps(_relative(tables, Path(place) if place else None))


def without_folders(text: str, data: Path | None = None) -> str:
    """An absolute path, perhaps after a `prefix:`, from the data's own name on, or else its last name alone."""
    prefix, colon, rest = text.partition(":")
    prefix, path = (prefix + colon, Path(rest)) if colon and not Path(text).is_absolute() else ("", Path(text))
    if not path.is_absolute():
        return text
    return prefix + (path.relative_to(data.parent).as_posix() if data and path.is_relative_to(data) else path.name)


def _relative(value: Any, data: Path | None) -> Any:
    if isinstance(value, dict):
        return {key: _relative(item, data) for key, item in value.items()}
    if isinstance(value, list):
        return [_relative(item, data) for item in value]
    return without_folders(value, data) if isinstance(value, str) else value
