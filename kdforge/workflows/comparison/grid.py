"""`--vary`: a recipe for each combination of some keys' values."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from kdforge.recipe.source import value_of
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import digest

Varied = Iterable[str] | Mapping[str, Sequence[Any]]
_MOST_ROWS, _LONGEST_NAME = 100, 100


def grid(varied: Varied) -> list[tuple[str, dict[str, Any]]]:
    """Each combination's keys, after what it adds to the recipe's name, which is also a folder's."""
    pairs = list(
        varied.items() if isinstance(varied, Mapping) else map(_parse, [varied] if isinstance(varied, str) else varied)
    )
    keys = [key for key, _ in pairs]
    for key, values in pairs:
        if keys.count(key) > 1 or isinstance(values, str) or not values:
            raise UserError("--vary takes each key once, with a list of one or more values.", key)
    if (rows := math.prod(len(values) for _, values in pairs)) > _MOST_ROWS:
        raise UserError(f"--vary makes {rows:,} combinations, and the limit is {_MOST_ROWS}.")
    combinations = (dict(zip(keys, each, strict=True)) for each in product(*(values for _, values in pairs)))
    return [(_suffix(each), each) for each in combinations]


def _parse(setting: str) -> tuple[str, list[Any]]:
    key, equals, text = (piece.strip() for piece in setting.partition("="))
    if not (key and equals):
        raise UserError(f"--vary takes KEY=VALUES, such as train.lr=1e-3,3e-3, not {setting!r}.")
    values = value_of(f"[{text}]")  # as TOML, so that a value may be a list
    return key, values if isinstance(values, list) else [value_of(word.strip()) for word in text.split(",")]


def _suffix(keys: dict[str, Any]) -> str:
    text = "".join(f",{key}={json.dumps(value, separators=(',', '='), default=str)}" for key, value in keys.items())
    safe = re.sub(r"[^\w.,=+\[\]{}-]", "_", text.replace('"', ""))
    return safe if len(safe.encode()) <= _LONGEST_NAME else f"{safe[: _LONGEST_NAME // 2]}-{digest(text)[:8]}"
