"""File plumbing that the core and plugins share."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]


def cache_folder() -> Path:
    """Where kdforge keeps what it can compute again."""
    return expanded(os.environ.get("KDFORGE_CACHE") or platformdirs.user_cache_dir("kdforge")).absolute()


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` for a home folder. `Path.expanduser` fails on a name such as `~data`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def digest(*parts: object) -> str:
    """A short hash of bytes, or of anything whose `repr` is whole and stable (so not arrays or sets)."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part if isinstance(part, bytes | memoryview) else repr(part).encode()).digest())
    return hasher.hexdigest()[:32]


def publish(draft: Path, path: Path) -> None:
    """Give a finished file its name, only once its bytes are on disk."""
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which becomes `path` whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        publish(draft, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()
