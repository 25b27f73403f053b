"""Which jobs are using the cache: each holds a lock that is named by the time it began."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from kdforge.runtime.files import cache_folder


@contextmanager
def using_cache() -> Iterator[bool]:
    """Yields whether the cache can be written to."""
    path = _locks() / f"{int(time.time())}-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        is_writable = False
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path))
            stack.callback(path.unlink, missing_ok=True)
            is_writable = True
        yield is_writable


def in_use_since() -> float | None:
    """When the oldest job that is still running began."""
    starts = []
    for path in _locks().glob("*-*"):
        try:
            with FileLock(path, blocking=False):
                path.unlink(missing_ok=True)  # its job was killed
        except Timeout:
            starts.append(float(path.name.partition("-")[0]))
    return min(starts, default=None)


def _locks() -> Path:
    return cache_folder() / "kdforge-jobs"
