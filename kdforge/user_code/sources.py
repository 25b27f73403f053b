"""Follows a file's import statements to the rest of the user's code."""

import ast
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import Distribution, distribution
from importlib.util import find_spec, resolve_name
from pathlib import Path

from kdforge.runtime.files import digest

type Modules = dict[str, tuple[Path, bytes]]
"""Each module's file and text, by its dotted name."""


@dataclass(frozen=True)
class Code:
    """A file, as the module `entry`, and the modules of the user's that it imports."""

    entry: str
    modules: Modules

    @property
    def path(self) -> Path:
        return self.modules[self.entry][0]

    @cached_property
    def key(self) -> str:
        return digest(self.entry, sorted((name, str(path), text) for name, (path, text) in self.modules.items()))


def read_code(path: Path) -> Code:
    """An installed package stays a library here, even an editable one: it may not survive a second import."""

    def root_of(top: str) -> Path | None:
        if is_library(top) or any(Distribution.discover(name=top)):
            return None
        return path.parent if any(_on_the_way(path.parent, top)) else root_on_path(top)

    entry = path.stem if path.stem.isidentifier() and root_of(path.stem) else "_file"
    return Code(entry, with_imports({entry: (path, path.read_bytes())}, root_of))


def with_imports(modules: Modules, root_of: Callable[[str], Path | None]) -> Modules:
    """`root_of` gives the folder that holds a top-level module, or None for one that is not to be followed."""
    found, unread, root_of = dict(modules), list(modules), cache(root_of)
    while unread:
        name = unread.pop()
        for imported in _imports(name, *found[name]):
            root = root_of(imported.partition(".")[0])
            for other, path in _on_the_way(root, imported) if root else ():
                if other not in found:
                    found[other] = path, path.read_bytes() if path.exists() else b""
                    unread.append(other)
    return found


def is_builtin(top: str) -> bool:
    """Whether a top-level module comes with Python or with kdforge."""
    return top in sys.stdlib_module_names or top in _own_packages()


def is_library(top: str) -> bool:
    root = root_on_path(top)
    return is_builtin(top) or (root is not None and root.name in ("site-packages", "dist-packages"))


def root_on_path(top: str) -> Path | None:
    with suppress(ImportError, ValueError):
        if spec := find_spec(top):
            places = [*(spec.submodule_search_locations or ()), *([spec.origin] if spec.has_location else [])]
            return Path(str(places[0])).parent if places else None
    return None


@cache
def _own_packages() -> set[str]:
    return {point.module.partition(".")[0] for point in distribution("kdforge").entry_points}


def _on_the_way(root: Path, name: str) -> Iterator[tuple[str, Path]]:
    """The packages above a module, and the module, as far as they exist."""
    parts = name.split(".")
    for depth in range(1, len(parts) + 1):
        place = root.joinpath(*parts[:depth])
        package, module = place / "__init__.py", place.with_suffix(".py")
        if module.is_file() and not package.is_file():
            yield ".".join(parts[:depth]), module
            return
        if not place.is_dir():
            return
        yield ".".join(parts[:depth]), package


def _imports(name: str, path: Path, text: bytes) -> Iterator[str]:
    """Those inside functions too. A file that doesn't parse has none, and fails if it is ever run."""
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)
