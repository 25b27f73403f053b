"""Finds every part that installed packages and a recipe's own files offer."""

import ast
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import pluggy

from kdforge.api.given import current_offer
from kdforge.registry import hooks
from kdforge.runtime.errors import UserError, suggest
from kdforge.user_code.importer import import_file
from kdforge.user_code.trust import UntrustedCode


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    package: str
    target: Callable[..., Any] | str

    def load(self) -> Callable[..., Any]:
        if not isinstance(self.target, str):
            return self.target
        try:
            return pkgutil.resolve_name(self.target)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f'{self.kind} "{self.name}" from {self.package} failed to import: {error!r}') from error

    def summary(self) -> str:
        """The docstring's first line. A lazy factory's is read from its source, which imports nothing heavy."""
        if not isinstance(self.target, str):
            return (inspect.getdoc(self.target) or "").partition("\n")[0]
        module, _, attribute = self.target.partition(":")
        try:
            spec = importlib.util.find_spec(module)
            nodes = ast.parse(Path(spec.origin).read_bytes()).body if spec and spec.origin else None
        except Exception as error:
            return f"(fails to import: {error!r})"
        if nodes is None:
            return f"(fails to import: no module {module})"
        definitions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
        text = next((ast.get_docstring(node) for node in definitions if node.name == attribute), None)
        return (text or "").partition("\n")[0]


class Registry:
    """A plugin that fails to load lands in `broken`, and matters only to recipes that need its names."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self.entries: list[Entry] = []
        self.broken: dict[str, str] = {}
        for point in entry_points(group="kdforge"):
            self._add(point.dist.name if point.dist else point.name, point.load)
        installed = len(self.entries)
        for file in dict.fromkeys(files):
            self._add(str(file), partial(import_file, file))
        # So that a loss that kdforge gains later can't break a recipe with its own of that name.
        own = {("loss", entry.name, "kdforge") for entry in self.entries[installed:] if entry.kind == "loss"}
        self.entries = [entry for entry in self.entries if (entry.kind, entry.name, entry.package) not in own]
        self.entries += [Entry("loss", name, "the caller", loss) for name, loss in current_offer().losses.items()]

    def _add(self, package: str, load: Callable[[], object]) -> None:
        # A manager for each plugin, so that an answer or a failure has one known author.
        manager = pluggy.PluginManager("kdforge")
        manager.add_hookspecs(hooks)
        try:
            manager.register(load(), package)
            manager.check_pending()
            self.entries += [
                Entry(kind, name, package, target)
                for kind, hook in hooks.HOOK_OF_KIND.items()
                for factories in getattr(manager.hook, hook)()
                for name, target in factories.items()
            ]
        except UntrustedCode:
            raise
        except (Exception, SystemExit) as error:
            self.broken[package] = f"{type(error).__name__}: {error}"

    def names(self, kind: str) -> list[str]:
        return list(dict.fromkeys(entry.name for entry in self.entries if entry.kind == kind))

    def find(self, kind: str, name: str) -> Entry:
        found = [entry for entry in self.entries if (entry.kind, entry.name) == (kind, name)]
        if len(found) > 1:
            packages = " and ".join(entry.package for entry in found)
            raise UserError(f'the {kind} "{name}" is claimed by both {packages}. Rename or uninstall one.')
        if not found:
            failures = [f"The plugin {package} failed to load ({why})." for package, why in self.broken.items()]
            raise UserError(" ".join([f"no such {kind}.", suggest(name, self.names(kind)), *failures]).strip())
        return found[0]
