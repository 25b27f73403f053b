"""Runs one of a teacher's models."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kdforge.api.models import Model
from kdforge.runtime.files import digest
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.tensors import concatenated, count_of, rows_of
from kdforge.teacher.identity import Hashes, outputs_key

_CPU_CHUNK_NUMBERS = 1_300_000  # of input; larger chunks fall out of the cache


class FrozenModel:
    """A model in evaluation mode whose outputs are rounded to the store's type, stored or not."""

    def __init__(self, model: Model, hardware: Hardware, code: Hashes, micro_batch: int | None) -> None:
        self.model = model.to(hardware.device).eval().requires_grad_(False)
        self.block = 32 if hardware.device.type == "cpu" else 128
        self.most_at_once = min(self.block, micro_batch or self.block)
        self.code, self._hardware = code, hardware
        self._fingerprint = ""

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides the outputs, given the inputs."""
        arithmetic = self._hardware.precision, self._hardware.device.type, self.block
        return self._fingerprint or digest(outputs_key(self.model, self.code), arithmetic)

    def finalise(self) -> None:
        """Declare the weights final, which lets the model rewrite them for speed."""
        if not self._fingerprint:
            self._fingerprint = self.fingerprint
            self.model.prepare_frozen(self._hardware.dtype)

    def __call__(self, inputs: Any, keys: Collection[str]) -> dict[str, Tensor]:
        """Those of the outputs that the model has."""
        count, size = count_of(inputs), self._chunk_size(inputs)
        chunks: list[Mapping[str, Tensor]] = []
        with torch.no_grad(), self._hardware.autocast():
            for start in range(0, count, size):
                outputs = self.model(rows_of(inputs, slice(start, start + size)), keys)
                chunks.append({key: self._rounded(key, part) for key in keys if (part := outputs.get(key)) is not None})
        return {key: concatenated([chunk[key] for chunk in chunks]) for key in chunks[0]}

    def _rounded(self, key: str, part: Tensor) -> Tensor:
        dtype = torch.float32 if key in self.model.unrounded else self._hardware.dtype
        return part.to(dtype) if part.is_floating_point() else part

    def _chunk_size(self, inputs: Any) -> int:
        if self._hardware.device.type != "cpu":
            return self.most_at_once
        numbers = sum(tensor[0].numel() for tensor in tree_leaves(inputs))
        return min(self.most_at_once, 1 << max(_CPU_CHUNK_NUMBERS // numbers, 1).bit_length() - 1)
