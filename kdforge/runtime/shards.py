"""Arrays of bytes on disk, found by keys of 16 bytes.

A shard never changes once it has its name, which is its checksum. So processes and machines share them with no locks.
"""

import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from kdforge.runtime.files import digest, replacing

_PARTS = ("keys", "shapes", "values")


class Shards:
    """Some shards, memory-mapped, with one index. Their arrays have the same number of dimensions."""

    def __init__(self, paths: Iterable[Path]) -> None:
        found = {path: parts for path in sorted(paths) if (parts := _read(path))}
        self.paths, self._values = list(found), [values for *_, values in found.values()]
        self.nbytes = sum(values.nbytes for values in self._values)
        keys, entries = [np.zeros((0, 16), np.uint8)], []
        for number, (own, shapes, _) in enumerate(found.values()):
            sizes = shapes.prod(1)
            keys.append(own)
            entries.append(np.column_stack([np.full(len(own), number), sizes.cumsum() - sizes, sizes, shapes]))
        self._keys, firsts = np.unique(np.concatenate(keys).view("S16")[:, 0], return_index=True)
        self._entries: Any = np.concatenate(entries or [np.zeros((0, 3), int)])[firsts]

    def __len__(self) -> int:
        return len(self._keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self.paths,)

    def find(self, key: bytes) -> np.ndarray | None:
        place = self._keys.searchsorted(key)
        if not key or self._keys[place : place + 1].tobytes() != key:
            return None
        number, start, size, *shape = self._entries[place].tolist()
        return self._values[number][start : start + size].reshape(shape)

    def places(self, keys: np.ndarray) -> np.ndarray:
        """For each of these "S16" keys, its place, or -1."""
        if not len(self):
            return np.full(len(keys), -1)
        places = self._keys.searchsorted(keys).clip(max=len(self) - 1)
        return np.where(self._keys[places] == keys, places, -1)

    def flat_at(self, places: np.ndarray) -> list[np.ndarray]:
        return [
            self._values[number][start : start + size] for number, start, size in self._entries[places, :3].tolist()
        ]

    def paths_at(self, places: np.ndarray) -> set[Path]:
        return {self.paths[number] for number in np.unique(self._entries[places[places >= 0], 0])}

    @staticmethod
    def paths_in(folder: Path) -> set[Path]:
        return set(folder.glob("*.safetensors"))

    @staticmethod
    def write(folder: Path, keys: bytes, arrays: Sequence[np.ndarray]) -> None:
        """`keys` are the arrays' keys, end to end."""
        if not arrays:
            return
        parts: list[np.ndarray] = [
            np.frombuffer(keys, np.uint8).reshape(len(arrays), 16),
            np.array([array.shape for array in arrays], np.int64),
            np.concatenate([array.ravel() for array in arrays]),
        ]
        with replacing(folder / _name_of(folder, parts)) as draft:
            save_file(dict(zip(_PARTS, parts, strict=True)), draft)

    @staticmethod
    def check(path: Path) -> bool:
        """Read it through, and delete it if it is damaged. Returns whether it is whole."""
        if not (is_whole := _name_of(path.parent, _read(path)) == path.name):
            path.unlink(missing_ok=True)
        return is_whole


def _name_of(folder: Path, parts: list[np.ndarray]) -> str:
    """With its folder's names, so that one that strays into another counts as damaged."""
    return f"{digest(folder.parts[-2:], [zlib.crc32(part.data) for part in parts])}.safetensors"


def _read(path: Path) -> list[np.ndarray]:
    with suppress(OSError, RuntimeError, SafetensorError), safe_open(path, "pt") as file:
        return [file.get_tensor(name).numpy() for name in _PARTS]
    return []
