"""Objects in memory, which `distill` offers to the parts that its recipe names. Nothing here imports torch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from kdforge.runtime.errors import UserError


@dataclass
class Offer:
    """`objects` go by their roles: "train", "val", "teacher" and "student". `losses` join the installed ones."""

    objects: Mapping[str, Any] = field(default_factory=dict)
    losses: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    converted: dict[tuple[str, Any], Any] = field(default_factory=dict)

    @contextmanager
    def made(self) -> Iterator[None]:
        with _OFFER.set(self):
            yield


_OFFER: ContextVar[Offer | None] = ContextVar("offer", default=None)


def current_offer() -> Offer:
    return _OFFER.get() or Offer()


def is_given(role: str) -> bool:
    return role in current_offer().objects


def given(role: str, convert: Callable[[Any], Any] | None = None) -> Any:
    """The caller's own object, which must be left as it is, or what `convert` made of it when it was first asked."""
    offer = current_offer()
    if role not in offer.objects:
        raise UserError(
            "was an object in memory, which `kdforge.distill` was given. To continue that run, repeat the call with "
            "resume=True. To score or quantise its student, give --data, or use the call's result."
        )
    if convert and (role, convert) not in offer.converted:
        offer.converted[role, convert] = convert(offer.objects[role])
    return offer.converted[role, convert] if convert else offer.objects[role]
