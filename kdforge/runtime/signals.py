"""Ctrl-C and SIGTERM: stop at once, or where a step is under way, as soon as it is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kdforge.runtime.errors import Interrupted


@contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def interrupt(number: int, _: Any = None) -> None:
    raise Interrupted(exit_code=128 + number)


@contextmanager
def signals_raised() -> Iterator[None]:
    with _handling(interrupt):
        yield


@contextmanager
def signals_held(received: list[int]) -> Iterator[None]:
    """Add signals to `received` instead. Launchers and schedulers send several, so a second one is not special."""
    with _handling(lambda number, _: received.append(number)):
        yield
