"""Teacher outputs on disk: a folder for each model and split, and in it a file for each output and view."""

import json
import math
import os
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from kdforge.runtime.files import digest, replacing

_CHECKSUM = np.dtype("<u8")


@dataclass(frozen=True)
class Layout:
    """The shape of one sample's output, and the type that it is stored in."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


class Shelf:
    """One output of one view: a checksum for each block of rows, and then the rows, memory-mapped.

    A block counts only while its checksum matches, so a killed fill or a damaged file just leaves blocks to compute.
    """

    def __init__(self, path: Path, layout: Layout, rows: int, block: int) -> None:
        self.layout, self.block = layout, block
        self._salt = zlib.crc32(f"{path.parent.name}/{path.name}".encode())
        blocks = math.ceil(rows / block)
        self._start = blocks * _CHECKSUM.itemsize
        size = self._start + rows * layout.row_bytes
        self._file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        if os.fstat(self._file.fileno()).st_size != size:
            self._file.truncate(size)
        mapped = np.asarray(np.memmap(self._file, np.uint8, "r"))
        self.checksums = mapped[: self._start].view(_CHECKSUM)
        self._rows = mapped[self._start :].reshape(rows, layout.row_bytes)

    def close(self) -> None:
        self._file.close()

    def has(self, block: int) -> bool:
        stored = int(self.checksums[block])
        return stored != 0 and stored == self._checksum(block, self._rows[block * self.block :][: self.block].data)

    def _checksum(self, block: int, rows: memoryview) -> int:
        return 1 << 32 | zlib.crc32(rows, self._salt ^ block)

    def write(self, block: int, values: Tensor) -> None:
        """Under the entry's lock."""
        if self.has(block):  # another run wrote it and may be reading it
            return
        rows = bytes_of(values.to(self.layout.dtype))
        # Written through the file: on a full disk, writing to the map would kill the process.
        self._file.seek(self._start + block * self.block * self.layout.row_bytes)
        self._file.write(rows)
        self._file.seek(block * _CHECKSUM.itemsize)
        self._file.write(np.array(self._checksum(block, rows), _CHECKSUM).tobytes())
        self._file.flush()

    def read(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self._rows[rows]).view(self.layout.dtype).view(len(rows), *self.layout.shape)


@dataclass(frozen=True)
class Entry:
    """All that is stored for one model on one split."""

    folder: Path
    model: str
    rows: int
    block: int

    def path(self, key: str, view: int) -> Path:
        return self.folder / f"view{view}-{digest(key)[:12]}.bin"

    def lock(self) -> FileLock:
        return FileLock(self.folder / ".lock")

    def shelf(self, key: str, view: int, layout: Layout) -> Shelf:
        about = self.folder / "about.json"
        if not about.exists():
            with replacing(about) as draft:
                draft.write_text(json.dumps({"model": self.model, "samples": self.rows}))
        about.touch()  # its time is the entry's last use
        return Shelf(self.path(key, view), layout, self.rows, self.block)
