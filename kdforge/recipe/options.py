"""A factory's keyword-only parameters as recipe options: validated by pydantic, with errors in plain words."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic
from pydantic_core import ErrorDetails, to_jsonable_python

from kdforge.runtime.errors import Problems, dotted, suggest

_CONFIG = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())


@cache
def options_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(factory, eval_str=True).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY}


def type_of(option: inspect.Parameter) -> Any:
    return Any if option.annotation is option.empty else option.annotation


def description_of(option: inspect.Parameter) -> str:
    """An option is described by a string among its `Annotated` metadata."""
    metadata = get_args(option.annotation)[1:] if get_origin(option.annotation) is Annotated else ()
    return next((item for item in reversed(metadata) if isinstance(item, str)), "")


def type_in_words(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_in_words(arguments[0])
    if origin is Literal:
        return ", ".join(map(json.dumps, arguments))
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(type_in_words(member) for member in arguments if member is not NoneType))
    if origin in (list, tuple, Sequence):
        return f"[{', '.join('...' if item is ... else type_in_words(item) for item in arguments)}]"
    words = {bool: "true or false", int: "integer", float: "number", str: "text", Path: "path"}
    return "anything" if annotation in (Any, inspect.Parameter.empty) else words.get(annotation, "table")


@cache
def _model_of(factory: Callable[..., Any], skip: frozenset[str]) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = {
        name: (type_of(option), ... if option.default is option.empty else option.default)
        for name, option in options_of(factory).items()
        if name not in skip
    }
    return pydantic.create_model("Options", __config__=_CONFIG, **fields)


def validate(
    factory: Callable[..., Any],
    table: Mapping[str, Any],
    skip: frozenset[str] = frozenset(),
    also: tuple[str, ...] = (),
) -> dict[str, Any]:
    """Every option's value, defaults included. `also` names keys of the same table that the caller has taken."""
    model = _model_of(factory, skip)
    try:
        # Strict JSON mode takes a list for a tuple and text for a path, but never text or true for a number.
        return dict(model.model_validate_json(json.dumps(table, default=str), strict=True))
    except pydantic.ValidationError as error:
        messages: dict[str, list[str]] = {}
        for detail in error.errors():
            key, message = _explain(detail, table, [*model.model_fields, *also])
            messages.setdefault(key, []).append(message)
    problems = Problems()
    for key, alternatives in messages.items():
        # A union fails once for each member; the failure inside a list or table says more than the others.
        if not any(other.startswith(f"{key}.") for other in messages):
            problems.add(key, alternatives[0])
    problems.raise_any()
    raise AssertionError("pydantic named no error")


def _explain(detail: ErrorDetails, table: Mapping[str, Any], known: list[str]) -> tuple[str, str]:
    path: list[str | int] = []
    value: Any = table
    for step in detail["loc"]:  # holds union members' names too, which are no keys
        if (isinstance(value, Mapping) and step in value) or (
            isinstance(value, list | tuple) and isinstance(step, int) and step < len(value)
        ):
            value = value[step]  # type: ignore[index]
            path.append(step)
    if detail["type"] == "missing":
        return dotted(*path, detail["loc"][-1]), "is required."
    if detail["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return dotted(*path), f"no such key. {suggest(str(path[0]), known) if len(path) == 1 else ''}".strip()
    if detail["type"] == "value_error":
        return dotted(*path), str(detail["ctx"]["error"])
    expected = detail["msg"].removeprefix("Input ").replace("an object", "a table")
    return dotted(*path), f"{expected}, not {json.dumps(value, default=str, ensure_ascii=False)}."


def plain(value: Any) -> Any:
    """A value as TOML can hold it. TOML has no null, so unset keys are left out."""
    value = to_jsonable_python(value)
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if item is not None}
    return [plain(item) for item in value] if isinstance(value, list) else value
