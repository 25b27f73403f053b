"""Failures that are reported in words, with no traceback."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(Exception):
    """A mistake that the user can fix. `key` is the option at fault; the core adds the table it is in.

    `fix` is the value that the option plainly needs. `init`, `search` and `distill` take it by themselves.
    """

    exit_code = 2

    def __init__(self, message: str = "", key: str = "", fix: object = None) -> None:
        super().__init__(message, key)
        self.fixes = {} if fix is None else {key: fix}
        self.problems = [(key, message)] if message else []
        self.source = ""

    def __str__(self) -> str:
        return "\n".join(": ".join(filter(None, (self.source, key, message))) for key, message in self.problems)


class RunError(Exception):
    """A run that began and could not go on: it diverged, or ran out of memory or disk."""

    exit_code = 1

    def __init__(self, message: str, resumable: bool = False) -> None:
        super().__init__(message)
        self.resumable = resumable


class Diverged(RunError):
    """A loss, a gradient or a weight stopped being finite."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. The message says how to continue."""

    def __init__(self, message: str = "", exit_code: int = 130) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Problems:
    """Collects mistakes, so that all of them are reported at once."""

    def __init__(self) -> None:
        self._error, self._known = UserError(), set[tuple[str, str]]()

    def add(self, key: str, message: str) -> None:
        if (key, message) not in self._known:
            self._known.add((key, message))
            self._error.problems.append((key, message))

    @contextmanager
    def under(self, table: str = "") -> Iterator[None]:
        """Keep any mistake raised inside, with its key placed under `table`, and go on after the block."""
        try:
            yield
        except UserError as error:
            for key, message in error.problems:
                self.add(dotted(table, key), message)
            self._error.fixes |= {dotted(table, key): fix for key, fix in error.fixes.items()}

    def raise_any(self) -> None:
        if self._error.problems:
            raise self._error


@contextmanager
def under(table: str) -> Iterator[None]:
    """Place the keys of a mistake raised inside under `table`."""
    problems = Problems()
    with problems.under(table):
        yield
    problems.raise_any()


@contextmanager
def in_file(source: str) -> Iterator[None]:
    """Name the file in which a mistake raised inside was made."""
    try:
        yield
    except UserError as error:
        error.source = error.source or source
        raise


def dotted(*keys: object) -> str:
    return ".".join(str(key) for key in keys if key != "")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them if they are few."""
    known = sorted(choices)
    if close := [c for c in known if c.lower() == word.lower()] or difflib.get_close_matches(word, known, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"Choose from: {', '.join(known)}." if 0 < len(known) <= 30 else ""
