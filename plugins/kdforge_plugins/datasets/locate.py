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
        found, folder = self._by_tail.get("/".join(parts), []), _folded(label or "") if len(parts) == 1 else ""
        for start in range(1, len(parts)):  # a path from another machine, or from the folder above
            if not found and (written.anchor or parts[start - 1] == _folded(self.root.name)):
                found, folder = self._by_tail.get("/".join(parts[start:]), []), parts[start - 1]
        found = [path for path in found if not self._is_namesake(path, folder, split)]
        if len(found) > 1:
            found = [
                path for path in found if split in {SPLITS.get(name.lower()) for name in self._folders(path)}
            ] or found
        if len(found) > 1:
            found = [path for path in found if label in self._folders(path)] or found
        return found

    def _is_namesake(self, path: str, folder: str, split: str) -> bool:
        """Where names repeat, a file that lies outside the row's own folder or split is only called the same."""
        own = {_folded(name) for name in self._folders(path)}
        splits, known = {SPLITS[name] for name in own if name in SPLITS}, self._folders_of_namesakes
        is_other_split = splits and split not in splits and split in map(SPLITS.get, known)
        return bool(is_other_split) or (folder in known and folder not in own)

    @cached_property
    def _folders_of_namesakes(self) -> set[str]:
        """The names of all the folders, or of none if no two files have the same name."""
        paths = {path for paths in self._by_tail.values() for path in paths}
        if len({_folded(path.rpartition(os.sep)[2]) for path in paths}) == len(paths):
            return set()
        return {name for tail in self._by_tail for name in tail.split("/")[:-1]}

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
