"""A sample as a data set lists it, and the usual names for splits."""

from collections.abc import Iterable
from dataclasses import dataclass

from kdforge_plugins.images.sources import Source

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
UNLABELLED = ("unlabelled", "unlabeled")


@dataclass(slots=True, eq=False)
class Row:
    """`split` is "train", "val" or "test". Rows of one `group` stay in one split."""

    source: Source
    label: str | None = None
    split: str = "train"
    group: str | None = None
    content: bytes = b""


def some(names: Iterable[str], most: int = 10) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")
