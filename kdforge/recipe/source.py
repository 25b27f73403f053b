"""Finds a recipe's text, reads it, and applies `--set`."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kdforge.runtime.errors import UserError, in_file, suggest
from kdforge.runtime.files import expanded

RecipeLike = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Iterable[str] | Mapping[str, Any]

_MOST_BYTES, _MOST_KEYS, _MOST_DEPTH = 5_000_000, 5000, 20
_TOO_DEEP = f"nested too deeply for a recipe: the limit is {_MOST_DEPTH} levels."
_PACKAGE = Path(__file__).parent.parent


@dataclass
class Source:
    """A recipe's tables, not yet validated."""

    name: str
    tables: dict[str, Any]
    folder: Path
    overridden: set[str] = field(default_factory=set)

    def set(self, key: str, value: Any) -> None:
        *parents, last = key.split(".")
        table: Any = self.tables
        try:
            for parent in parents:
                table = table[int(parent)] if isinstance(table, list) else table.setdefault(parent, {})
            table[int(last) if isinstance(table, list) else last] = value
        except AttributeError, IndexError, TypeError, ValueError:
            raise UserError(f"--set can't reach it: the recipe has no table {'.'.join(parents)}.", key) from None
        self.overridden.add(key)

    def locate(self, key: str, path: Path) -> Path:
        """A path in the file is relative to the file; one typed in a command, to the current folder."""
        typed = any(f"{key}.".startswith(f"{overridden}.") for overridden in self.overridden)
        return Path(os.path.normpath((Path.cwd() if typed else self.folder) / expanded(path)))


def shipped_recipes() -> dict[str, Path]:
    in_checkout, in_wheel = _PACKAGE.parent / "recipes", _PACKAGE / "shipped_recipes"
    return {path.stem: path for path in sorted((in_wheel if in_wheel.is_dir() else in_checkout).glob("*.toml"))}


def read_source(recipe: RecipeLike, overrides: Overrides = ()) -> Source:
    if isinstance(recipe, Mapping):
        source = Source("recipe", _copied(recipe), Path.cwd())
    else:
        with in_file(str(recipe)):
            path = _find(Path(recipe))
            source = Source(str(recipe), _read(path), path.absolute().parent)
    with in_file(source.name):
        for key, value in settings_of(overrides).items():
            source.set(key, value)
        _check_size(source.tables)
    return source


def settings_of(overrides: Overrides) -> dict[str, Any]:
    """Dotted keys and their values, in the order to apply them."""
    if isinstance(overrides, Mapping):
        return _copied(overrides)
    settings: dict[str, Any] = {}
    for key, value in map(_parse, [overrides] if isinstance(overrides, str) else overrides):
        settings.pop(key, None)
        settings[key] = value
    return settings


def _check_size(tables: dict[str, Any]) -> None:
    level: list[Any] = [tables]
    keys = 0
    for _ in range(_MOST_DEPTH):
        keys += sum(len(each) for each in level if isinstance(each, dict))
        values = [value for each in level for value in (each.values() if isinstance(each, dict) else each)]
        for value in values:
            if isinstance(value, str):
                refuse_undecodable(value)
        level = [value for value in values if isinstance(value, dict | list)]
    if keys > _MOST_KEYS:
        raise UserError(f"too large for a recipe: the limit is {_MOST_KEYS:,} keys.")
    if level:
        raise UserError(_TOO_DEEP)


def refuse_undecodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeError:
        raise UserError(f"{text} has a name that is not UTF-8, which a recipe can't hold. Rename it.") from None


def _copied(tables: Mapping[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(dict(tables), default=str))


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    shipped = shipped_recipes()
    name = path.name.removesuffix(".toml")
    if str(path.parent) in (".", "recipes") and name in shipped:
        return shipped[name]
    raise UserError(f"no such file or shipped recipe. {suggest(name, shipped)}")


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"too large for a recipe: the limit is {_MOST_BYTES:,} bytes.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError("not UTF-8 text. Save the recipe as UTF-8.") from None
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except tomllib.TOMLDecodeError as error:
        hint = " Put a Windows path in 'single quotes'." if "\\" in str(error) or "hex" in str(error) else ""
        raise UserError(f"not valid TOML: {error}.{hint}") from None


def _parse(setting: str) -> tuple[str, Any]:
    key, equals, text = (piece.strip() for piece in setting.partition("="))
    if not (key and equals):
        raise UserError(f"--set takes KEY=VALUE, such as train.epochs=3, not {setting!r}.")
    return key, value_of(text)


def value_of(text: str) -> Any:
    """As TOML, or else the text itself."""
    with suppress(tomllib.TOMLDecodeError, RecursionError):
        return tomllib.loads(f"value = {text}")["value"]
    return text
