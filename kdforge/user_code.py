"""Runs users' Python files as modules, here and in the processes that this one starts."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from kdforge.files import digest

type Sources = Mapping[str, tuple[Path, bytes]]
"""Each file's path and text, by its module's name."""


class _Importer(MetaPathFinder, Loader):
    """Serves the bytes that were read, so no process sees a later edit, or bytecode cached before an earlier one."""

    def __init__(self) -> None:
        self.sources: dict[str, tuple[Path, bytes]] = {}

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return spec_from_file_location(name, self.sources[name][0], loader=self) if name in self.sources else None

    def exec_module(self, module: ModuleType) -> None:
        path, source = self.sources[module.__name__]
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        exec(compile(source, path, "exec"), vars(module))


_IMPORTER = _Importer()


def import_file(path: Path) -> ModuleType:
    """Run a Python file as a module that can import its neighbours."""
    source = path.read_bytes()
    if path.suffix != ".py":
        raise ImportError(f"{path} is not a .py file")
    name = f"kdforge_file_{digest(str(path), source)}"
    make_importable({name: (path, source)})
    return import_module(name)


def imported_sources() -> Sources:
    return _IMPORTER.sources


def make_importable(sources: Sources) -> None:
    """A file runs only when its module is imported, as unpickling one of its classes does."""
    _IMPORTER.sources.update(sources)
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.append(_IMPORTER)
