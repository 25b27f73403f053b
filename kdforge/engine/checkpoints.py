"""A checkpoint is one safetensors file, with its position as JSON in the header, so one rename replaces it whole."""

import json
import os
import shutil
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kdforge.engine.log import MetricsLog
from kdforge.runtime.errors import RunError, UserError
from kdforge.runtime.files import publish
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.tensors import bytes_of

Tensors = dict[str, dict[str, Tensor]]


class Checkpoints:
    """With the `log` that they point into. Only the first process touches the disk, so machines need not share one."""

    def __init__(self, run: Path, hardware: Hardware) -> None:
        self._folder = folder = run / "checkpoints"
        self.log, self._hardware = MetricsLog(run, hardware.is_main), hardware
        self._path, self._draft = folder / "last.safetensors", folder / "next.draft"
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, position: dict[str, Any], tensors: Tensors) -> None:
        """Returns once the tensors are copied; they reach the disk while training goes on."""
        if not self._hardware.is_main:
            return
        self.wait()
        flat = {
            f"{group}/{name}": value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for group, named in tensors.items()
            for name, value in named.items()
        }
        self._writing = self._writer.submit(self._write, json.dumps(position), flat)

    def _write(self, position: str, tensors: dict[str, Tensor]) -> None:
        try:
            self._folder.mkdir(exist_ok=True)
            with self.log.path.open("ab") as log:  # the position counts its bytes
                os.fsync(log.fileno())
            save_file(tensors, self._draft, {"position": position, "checksum": _checksum(position, tensors)})
            publish(self._draft, self._path)
        except (OSError, SafetensorError) as error:
            self._draft.unlink(missing_ok=True)
            message = f"can't write a checkpoint in {self._folder}: {error}. The last one is whole."
            raise RunError(message, resumable=True) from error

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self.log.close()
        self._writer.shutdown()

    def exist(self) -> bool:
        return self._writing is not None or self._folder.exists()

    def has_one(self) -> bool:
        """A whole one, where `exist` also counts one that is being written."""
        return self._path.exists()

    def load(self) -> tuple[dict[str, Any], Tensors]:
        """Both are empty if there is no checkpoint yet."""
        return self._hardware.on_main(self._read)

    def _read(self) -> tuple[dict[str, Any], Tensors]:
        for leftover in self._folder.glob("*"):
            if leftover != self._path and leftover.is_file():  # from a write that was killed
                leftover.unlink()
        if not self._path.exists():
            return {}, {}
        try:
            with safe_open(self._path, "pt") as file:
                flat, about = {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118
            position = json.loads(about["position"])
            if "checksum" in about and about["checksum"] != _checksum(about["position"], flat):  # format 1 has none
                raise ValueError("its checksum doesn't match")
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{self._path} is damaged ({error}). Restore it, or delete it to start over.") from error
        tensors: Tensors = {}
        for key, tensor in flat.items():
            group, _, name = key.partition("/")
            tensors.setdefault(group, {})[name] = tensor
        return position, tensors

    def remove(self) -> None:
        if self._hardware.is_main:
            self.wait()
            shutil.rmtree(self._folder, ignore_errors=True)


def _checksum(position: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(position.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(bytes_of(tensors[key]), zlib.crc32(key.encode(), checksum))
    return str(checksum)
