"""What a report is made of. Every string is shown as text, never as markup."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kdforge.api.evaluator import Observer


@dataclass(frozen=True)
class Picture:
    encoded: bytes
    caption: str
    format: Literal["png", "jpeg"] = "png"
    width: int = 300
    """On the page, in CSS px."""


@dataclass(frozen=True, kw_only=True)
class Panel:
    """A section of the page. A long table is folded after its first rows, so put what matters there.

    `holds` names the user's samples that it shows, if it does, as in "texts". `report_samples = false` drops it.
    """

    title: str
    text: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    pictures: Sequence[Picture] = ()
    listing: str = ""
    holds: str = ""


class Reporter(Observer):
    """Watches the saved student's evaluation, and then gives panels."""

    @abstractmethod
    def panels(self) -> list[Panel]: ...
