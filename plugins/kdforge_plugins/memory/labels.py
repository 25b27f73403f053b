"""Labels as Python values, turned into those of a data set's rows."""

import json
import math
from collections.abc import Sequence
from typing import Any

from kdforge import UserError

_MOST_CLASSES = 1_000_000


def kind_of_labels(labels: Sequence[Any]) -> str:
    """ "class", "several" or "numbers", by their types. Rows that each hold a single 1 are classes."""
    given = [label for label in labels if not _is_missing(label)]
    if all(len(each := _as_list(label)) == 1 and isinstance(each[0], int | str) for label in given):
        return "class"
    if not _are_vectors(given):
        return "several"
    vectors = list(map(_as_list, given))
    if not all(value in (0, 1) for vector in vectors for value in vector):
        return "numbers"
    return "class" if len(vectors[0]) > 1 and all(sum(vector) == 1 for vector in vectors) else "several"


def named(labels: Sequence[Any], kind: str, names: Sequence[str]) -> tuple[list[str | None], list[str]]:
    """Each row's label, and the classes in the order of the labels' own numbers, if they have any."""
    given = [label for label in labels if not _is_missing(label)]
    if kind == "class" and given and len(_as_list(given[0])) > 1 and _are_vectors(given):
        labels = [None if _is_missing(label) else label.index(max(label)) for label in labels]
        return named(labels, kind, names or list(map(str, range(len(given[0])))))
    if kind == "numbers" or (kind == "several" and _are_vectors(given)):
        return _of_vectors(labels, given, kind, list(names))
    items = [item for label in given for item in _as_list(label)]
    for item in items:
        if not (isinstance(item, str) or (isinstance(item, int | float) and float(item).is_integer())):
            raise UserError(f"should be whole numbers or names, and one is {item!r:.40}.", "labels")
    count = max((int(item) + 1 for item in items if not isinstance(item, str)), default=0)
    if count > (len(names) or _MOST_CLASSES):
        raise UserError(f"a label is {count - 1:,}, and there can be only {len(names) or _MOST_CLASSES:,} classes.")
    classes = list(names) or list(map(str, range(count)))

    def names_in(label: Any) -> list[str]:
        return [item if isinstance(item, str) else classes[int(item)] for item in _as_list(label) if _is_name(item)]

    if kind == "class":
        return [None if _is_missing(label) else next(iter(names_in(label)), None) for label in labels], classes
    return [None if _is_missing(label) else json.dumps(dict.fromkeys(names_in(label), 1)) for label in labels], classes


def _of_vectors(
    labels: Sequence[Any], given: list[Any], kind: str, names: list[str]
) -> tuple[list[str | None], list[str]]:
    widths = {len(_as_list(label)) for label in given} or {len(names)}
    if len(widths) > 1 or (names and {len(names)} != widths):
        raise UserError(f"each should hold {len(names) or min(widths)} values, and some hold {max(widths)}.", "labels")
    values = [value for label in given for value in _as_list(label)]
    if not all(isinstance(value, int | float | None) and value not in (math.inf, -math.inf) for value in values):
        raise UserError("should be finite numbers, or NaN where one is missing.", "labels")
    names = names or (["value"] if widths == {1} else list(map(str, range(min(widths)))))

    def values_in(label: Any) -> str | None:
        known = {name: value for name, value in zip(names, _as_list(label), strict=False) if not _is_missing(value)}
        return json.dumps({name: float(v) for name, v in known.items() if v or kind == "numbers"}) if known else None

    return list(map(values_in, labels)), names


def _are_vectors(labels: list[Any]) -> bool:
    """Numbers or flags in fixed places, and not lists of classes."""
    vectors = list(map(_as_list, labels))
    values = [value for vector in vectors for value in vector]
    if len(set(map(len, vectors))) != 1 or any(isinstance(value, str) for value in values):
        return False
    is_repeating = any(len(set(vector)) < len(vector) for vector in vectors)
    return is_repeating or set(values) <= {0, 1} or any(isinstance(value, float) for value in values)


def _as_list(label: Any) -> list[Any]:
    return label if isinstance(label, list) else [label]


def _is_missing(label: Any) -> bool:
    return label is None or label != label or label == ""


def _is_name(item: Any) -> bool:
    """A negative number is no label."""
    return isinstance(item, str) or item >= 0
