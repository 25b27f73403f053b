"""Runs one of a teacher's models, and names everything that decides its outputs."""

import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kdforge.files import digest
from kdforge.parts.models import Model
from kdforge.teacher.store import bytes_of
from kdforge.training.hardware import Hardware

_CPU_CHUNK_NUMBERS = 1_300_000  # of input; larger chunks fall out of the cache


def rows_of(inputs: Any, rows: slice) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[rows], inputs)


def count_of(inputs: Any) -> int:
    return len(tree_leaves(inputs)[0])


def weights_digest(model: nn.Module) -> str:
    tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    return digest([(name, tensor.shape, tensor.dtype, digest(bytes_of(tensor))) for name, tensor in tensors.items()])


def model_digest(model: Model) -> str:
    """Covers the weights, the input's preparation, every module's plain settings, and the source of its class."""
    settings, files = [], set()
    for name, module in model.named_modules():
        public = (
            (key, value) for key, value in vars(module).items() if key[0] != "_" and key not in ("training", "name")
        )
        settings.append(
            (
                name,
                type(module).__name__,
                [(key, plain) for key, value in public if (plain := _setting(value)) is not None],
            )
        )
        for ancestor in type(module).__mro__[:-1]:
            with suppress(OSError, TypeError):  # defined at a prompt, or in C
                files.add(Path(inspect.getfile(ancestor)))
    sources = sorted(digest(file.read_bytes()) for file in files if file.is_file())
    return digest(weights_digest(model), model.input_form, settings, sources, torch.__version__)


def _setting(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    return value if isinstance(value, bool | int | float | str) else getattr(value, "__qualname__", None)


class Frozen:
    """A model in evaluation mode whose outputs are rounded to the store's type, stored or not."""

    def __init__(self, model: Model, hardware: Hardware) -> None:
        self.model = model.to(hardware.device).eval().requires_grad_(False)
        self.block = 32 if hardware.device.type == "cpu" else 128
        self.most_at_once = self.block
        self._hardware = hardware
        self._fingerprint = ""

    def finalise(self) -> str:
        """Declare the weights final. Returns a hash of all that decides the outputs, given the inputs."""
        if not self._fingerprint:
            hardware = self._hardware
            self._fingerprint = digest(model_digest(self.model), hardware.precision, hardware.device.type, self.block)
            self.model.prepare_frozen(hardware.dtype)
        return self._fingerprint

    def __call__(self, inputs: Any, keys: Collection[str]) -> dict[str, Tensor]:
        """Those of the outputs that the model has."""
        count, size = count_of(inputs), self._chunk_size(inputs)
        chunks: list[Mapping[str, Tensor]] = []
        with torch.no_grad(), self._hardware.autocast():
            for start in range(0, count, size):
                outputs = self.model(rows_of(inputs, slice(start, start + size)), keys)
                chunks.append({key: self._rounded(key, part) for key in keys if (part := outputs.get(key)) is not None})
        return {key: torch.cat([chunk[key] for chunk in chunks]) for key in chunks[0]}

    def _rounded(self, key: str, part: Tensor) -> Tensor:
        dtype = torch.float32 if key in self.model.unrounded else self._hardware.dtype
        return part.to(dtype) if part.is_floating_point() else part

    def _chunk_size(self, inputs: Any) -> int:
        if self._hardware.device.type != "cpu":
            return self.most_at_once
        numbers = sum(tensor[0].numel() for tensor in tree_leaves(inputs))
        return min(self.most_at_once, 1 << max(_CPU_CHUNK_NUMBERS // numbers, 1).bit_length() - 1)
