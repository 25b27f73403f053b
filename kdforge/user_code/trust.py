"""Code that only a run's folder names may run once a run of this user's has recorded it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import platformdirs

from kdforge.runtime.errors import UserError
from kdforge.user_code.sources import Code

_TRUST_CODE: ContextVar[bool | None] = ContextVar("trust_code", default=None)
_named_by_the_user: set[str] = set()


class UntrustedCode(UserError):
    pass


@contextmanager
def named_by_a_folder(trust_code: bool) -> Iterator[None]:
    """The files that are run inside may be someone else's. The outermost say holds, or a folder could trust itself."""
    outer = _TRUST_CODE.get()
    with _TRUST_CODE.set(trust_code if outer is None else outer):
        yield


def check_trust(code: Code) -> None:
    trust_code = _TRUST_CODE.get()
    if trust_code is None:
        _named_by_the_user.add(code.key)
    elif not (trust_code or code.key in _named_by_the_user or _mark(code).exists()):
        files = ", ".join(str(path) for path, text in code.modules.values() if text)
        raise UntrustedCode(
            f"this would run the Python in {files}, which no run of yours has recorded as it now is. If you trust "
            "it, add --trust-code, or trust_code = true in a recipe or in Python."
        )


def pass_on_trust(code: Code, fuller: Code) -> None:
    if code.key in _named_by_the_user:
        _named_by_the_user.add(fuller.key)


def record_as_own(codes: Iterable[Code]) -> None:
    for code in codes:
        _named_by_the_user.add(code.key)
        with suppress(OSError):  # a read-only home only means that `--trust-code` will be asked for
            _mark(code).parent.mkdir(parents=True, exist_ok=True)
            _mark(code).touch()


def _mark(code: Code) -> Path:
    """Not in the cache, which may be cleared, or shared with other users."""
    return platformdirs.user_state_path("kdforge") / "own-code" / code.key
