"""A sample as a data set lists it, and the usual names for splits."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLITS_WITH_DEV = SPLITS | {"dev": "val"}
UNLABELLED = ("unlabelled", "unlabeled")


@dataclass(slots=True, eq=False)
class Row:
    """`source` has a `name`. `split` is "train", "val" or "test". Rows of one `group` stay in one split.

    `content` is a hash of the sample as it is stored. `likeness` starts with one that is the same for its copies.
    `values` are its numbers by name, or a 1 for each of several labels.
    """

    source: Any
    label: str | None = None
    split: str = "train"
    group: str | None = None
    content: bytes = b""
    likeness: bytes = b""
    values: dict[str, float] | None = None

    def __post_init__(self) -> None:
        self.label = self.label and unicodedata.normalize("NFC", self.label)  # macOS spells accents apart


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_in_name(name: str, splits: Mapping[str, str]) -> str | None:
    """That of a file called `train`, `val_labels` or `test-00001`. None if it names none, or several."""
    named = {splits[word] for word in words_of(name) if word in splits}
    return named.pop() if len(named) == 1 else None


def labels_of(rows: Iterable[Row]) -> set[str]:
    return {row.label for row in rows if row.label is not None}


def some(names: Iterable[str], most: int = 10) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")
