"""Runs users' files as modules, here and in the processes that this one starts.

A file and the modules that it imports make a package that is named by their text. So an edit is never missed, two
versions can run side by side, and a saved copy can stand in for the files.
"""

import builtins
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from kdforge.user_code.sources import Code, read_code
from kdforge.user_code.trust import check_trust, pass_on_trust

_SAVED: ContextVar[tuple[Code, ...]] = ContextVar("saved", default=())
_WATCHERS: ContextVar[tuple[list[Code], ...]] = ContextVar("watchers", default=())


class _Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.packages: dict[str, Code] = {}

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, inner = name.partition(".")
        if package not in self.packages:
            return None
        if not inner:
            return ModuleSpec(name, self, is_package=True)
        if inner not in self.packages[package].modules:
            return None
        path = self.packages[package].modules[inner][0]
        folders = [str(path.parent)] if path.name == "__init__.py" else None
        return spec_from_file_location(name, path, loader=self, submodule_search_locations=folders)

    def exec_module(self, module: ModuleType) -> None:
        package, _, inner = module.__name__.partition(".")
        code = self.packages[package]
        if inner:
            path, text = code.modules[inner]
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(self._import, package)}
            exec(compile(text, path, "exec"), vars(module))
        elif code.path.parent.is_dir() and str(code.path.parent) not in sys.path:  # for imports by a computed name
            sys.path.append(str(code.path.parent))

    def _import(
        self, package: str, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self.packages[package].modules:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{package}.{top}"]


_IMPORTER = _Importer()


def import_file(path: Path, text: bytes | None = None) -> ModuleType:
    """Run a Python file as a module that can import its neighbours. With `text`, the file need not exist."""
    if path.suffix != ".py":
        raise ImportError(f"{path} is not a .py file")
    saved = next((code for code in _SAVED.get() if code.path == path), None)
    saved = saved or (None if text is None else Code(path.stem, {path.stem: (path, text)}))
    code = saved or read_code(path)
    check_trust(code)
    make_importable([code])
    module = import_module(f"{_package(code)}.{code.entry}")
    # Read again, since a file that adds to `sys.path` shows where its imports are only by running.
    fuller = saved or read_code(path)
    pass_on_trust(code, fuller)
    for watcher in _WATCHERS.get():
        watcher.extend([code, fuller])
    return module


@contextmanager
def saved_copies(codes: Iterable[Code]) -> Iterator[None]:
    """These stand in for their files."""
    with _SAVED.set(tuple(codes)):
        yield


@contextmanager
def watching_imports() -> Iterator[list[Code]]:
    """Yields a list that gains whatever `import_file` is asked for. A file's last entry is its fullest."""
    seen: list[Code] = []
    with _WATCHERS.set((*_WATCHERS.get(), seen)):
        yield seen


def code_of_module(name: str) -> Code | None:
    return _IMPORTER.packages.get(name.partition(".")[0])


def importable_code() -> list[Code]:
    return list(_IMPORTER.packages.values())


def make_importable(codes: Iterable[Code]) -> None:
    """A file runs only when its module is imported, as unpickling one of its classes does."""
    _IMPORTER.packages |= {_package(code): code for code in codes}
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)


def _package(code: Code) -> str:
    return f"kdforge_file_{code.key}"
