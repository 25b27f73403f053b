"""File plumbing that the core and plugins share."""

import hashlib
import importlib.util
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import platformdirs


def cache_folder() -> Path:
    """Where kdforge keeps what it can compute again."""
    return Path(os.environ.get("KDFORGE_CACHE") or platformdirs.user_cache_dir("kdforge")).expanduser().absolute()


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
    finally:
        draft.unlink(missing_ok=True)


def import_file(path: Path) -> ModuleType:
    """Run a Python file as a module that can import its neighbours."""
    source = path.read_bytes()
    name = f"kdforge_file_{digest(str(path), source)}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None:
            raise ImportError(f"{path} is not a .py file")
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Compiled from the bytes just read: cached bytecode misses an edit made within the same second.
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
