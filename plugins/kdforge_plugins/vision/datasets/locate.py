"""Finds the file that a table's cell means."""

import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PureWindowsPath

from kdforge_plugins.tables.rows import SPLITS, split_in_name
from kdforge_plugins.vision.datasets.files import images_under


class Locator:
    """A cell may be a path from any system, in any letter case, and may lack its first folders or its ending."""

    def __init__(self, root: Path) -> None:
        self.root = root

    @cached_property
    def images(self) -> list[tuple[tuple[str, ...], str]]:
        return images_under(self.root)

    def knows(self, cell: str) -> bool:
        """Whether some image has this name, whatever the folders before it."""
        return _folded(cell.replace("\\", "/").rpartition("/")[2]) in self._names

    @cached_property
    def _names(self) -> set[str]:
        names = {_folded(path.rpartition(os.sep)[2]) for _, path in self.images}
        return names | {name.rpartition(".")[0] or name for name in names}

    def find(self, cell: str, split: str, label: str | None, beside: Path) -> list[str]:
        """Every file that fits. Of several, those in a folder named after the row's split or label are preferred."""
        for folder_path in dict.fromkeys((beside, self.root)):
            direct = os.path.normpath(os.path.join(folder_path, cell.replace("\\", "/")))  # noqa: PTH118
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
                path for path in found if split in {split_in_name(name, SPLITS) for name in self._folders(path)}
            ] or found
        if len(found) > 1:
            found = [path for path in found if label in self._folders(path)] or found
        return found

    def _is_namesake(self, path: str, folder: str, split: str) -> bool:
        """Where names repeat, a file that lies outside the row's own folder or split is only called the same."""
        own, known = [_folded(name) for name in self._folders(path)], self._folders_of_namesakes

        def stands_beside(name: str) -> bool:
            return name not in own and any((*own[:depth], name) in known for depth in range(len(own) + 1))

        splits = {SPLITS[name] for name in own if name in SPLITS}
        is_other_split = (
            splits and split not in splits and any(SPLITS[name] == split for name in filter(stands_beside, SPLITS))
        )
        return bool(is_other_split) or stands_beside(folder)

    @cached_property
    def _folders_of_namesakes(self) -> set[tuple[str, ...]]:
        """All the folders, or none if no two files have the same name."""
        if len({_folded(path.rpartition(os.sep)[2]) for _, path in self.images}) == len(self.images):
            return set()
        folders = {parts for parts, _ in self.images}
        return {tuple(map(_folded, parts[:depth])) for parts in folders for depth in range(1, len(parts) + 1)}

    def _folders(self, path: str) -> tuple[str, ...]:
        return Path(path).relative_to(self.root).parts[:-1]

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for folders, path in self.images:
            name = path.rpartition(os.sep)[2]
            for last in {name, name.rpartition(".")[0] or name}:
                for start in range(len(folders) + 1):
                    files[_folded("/".join((*folders[start:], last)))].append(path)
        return files


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()
