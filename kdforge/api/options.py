"""Options that several factories share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def grouped_options[Built](factory: Callable[..., Built]) -> Callable[..., Built]:
    """For a factory whose parameters after the first are keyword-only dataclasses: their fields are its options."""
    first, *rest = inspect.signature(factory, eval_str=True).parameters.values()
    groups = {group.annotation: inspect.signature(group.annotation, eval_str=True).parameters for group in rest}

    @wraps(factory)
    def build(context: Any, **options: Any) -> Built:
        return factory(
            context,
            *(group(**{name: options[name] for name in options if name in own}) for group, own in groups.items()),
        )

    options = [option for own in groups.values() for option in own.values()]
    build.__signature__ = inspect.Signature([first, *options])  # type: ignore[attr-defined]
    return build
