"""Lines of the recipe that `kdforge init` writes."""

from collections.abc import Mapping
from typing import Any

import tomli_w

from kdforge import Dataset
from kdforge_plugins.classify.kinds import kind_in

FEW_LABELS = 10  # in a class
_LABELLED_SHARE = 0.15


def line(text: str, comment: str, present: object = True) -> list[str]:
    return [f"{text:<38} # {comment}" if comment else text] if present else []


def model_lines(table: dict[str, Any], comments: Mapping[str, str] | None = None) -> list[str]:
    def written(key: str, value: Any) -> str:
        return f"{key} = {value}" if isinstance(value, list) else tomli_w.dumps({key: value}).strip()

    own = {key: value for key, value in table.items() if key != "members"}
    return [text for key, value in own.items() for text in line(written(key, value), (comments or {}).get(key, ""))]


def member_lines(table: dict[str, Any], comments: Mapping[str, str] | None = None) -> list[str]:
    return [
        text for each in table.get("members", ()) for text in ("", "[[teacher.members]]", *model_lines(each, comments))
    ]


def share_lines(labelled: int, samples: int) -> list[str]:
    return line(f"labelled_share = {_LABELLED_SHARE}", "of each batch", 0 < labelled < _LABELLED_SHARE * samples)


def evaluator_lines(data: Dataset) -> list[str]:
    """Agreement with the teacher, where no label can score the student."""
    names = (
        ("agreement", "relation")
        if data.classes and not data.val.labelled.any() and kind_in(data.facts) == "class"
        else ()
    )
    return ["", "[evaluator]"] * bool(names) + [f"{name} = {{}}" for name in names]
