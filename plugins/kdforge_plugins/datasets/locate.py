"""Finds the file that a table's cell means."""

import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PureWindowsPath

from kdforge_plugins.datasets.files import images_under
from kdforge_plugins.datasets.rows import SPLITS


class Locator:
    """A cell may be a path from any system, in any letter case, and may lack its first folders or its ending."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, cell: str, split: str, label: str | None) -> list[str]:
        """Every file that fits. Of several, those in a folder named after the row's split or label are preferred."""
        direct = os.path.normpath(os.path.join(self.root, cell.replace("\\", "/")))  # noqa: PTH118
        if os.path.isfile(direct):  # noqa: PTH113
            return [direct]
        written = PureWindowsPath(_folded(cell))
        parts = [part for part in written.parts if part != ".."]
        found = self._by_tail.get("/".join(parts), [])
        for start in range(1, len(parts)):  # a path from another machine, or from the folder above
            if not found and (written.anchor or parts[start - 1] == _folded(self.root.name)):
                found = self._by_tail.get("/".join(parts[start:]), [])
        if len(found) > 1:
            found = [
                path for path in found if split in {SPLITS.get(name.lower()) for name in self._folders(path)}
            ] or found
        if len(found) > 1:
            found = [path for path in found if label in self._folders(path)] or found
        return found

    def _folders(self, path: str) -> tuple[str, ...]:
        return Path(path).relative_to(self.root).parts[:-1]

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for folders, path in images_under(self.root):
            name = path.rpartition(os.sep)[2]
            for last in {name, name.rpartition(".")[0] or name}:
                for start in range(len(folders) + 1):
                    files[_folded("/".join((*folders[start:], last)))].append(path)
        return files


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
