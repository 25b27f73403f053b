"""Lines of the recipe that `kdforge init` writes."""

from collections.abc import Mapping
from typing import Any

import tomli_w


def line(text: str, comment: str, present: object = True) -> list[str]:
    return [f"{text:<38} # {comment}" if comment else text] if present else []


def model_lines(table: dict[str, Any], comments: Mapping[str, str] | None = None) -> list[str]:
    def written(key: str, value: Any) -> str:
        return f"{key} = {value}" if isinstance(value, list) else tomli_w.dumps({key: value}).strip()

    return [text for key, value in table.items() for text in line(written(key, value), (comments or {}).get(key, ""))]
