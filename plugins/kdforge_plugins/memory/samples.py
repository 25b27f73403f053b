"""Samples in memory: what kind they are, their hashes and labels, and whether two readings of one may differ."""

import hashlib
import os
import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves

from kdforge import Console, UserError, digest
from kdforge_plugins.memory.reading import reading_of
from kdforge_plugins.vision.datasets.files import PICTURE_ENDINGS
from kdforge_plugins.vision.images.arrays import as_picture, is_array, is_one_picture
from kdforge_plugins.vision.images.decode import upright_rgb
from kdforge_plugins.vision.images.likeness import likeness

Kind = Literal["images", "texts", "tensors"]
_READ_AGAIN = 64
_ONE_READER = threading.Lock()  # a user's data set need not bear threads


class Samples:
    """`read` gives a Pillow image, a file's name or bytes, a tuple of texts, or a tensor or a dict of them."""

    def __init__(self, given: Any) -> None:
        self._reading = reading = reading_of(given)
        self.names, self.is_fixed = reading.names, reading.fixed
        if not reading.length:
            raise UserError("holds no samples.")
        with _seeded(0):
            self.kind = _kind_of(reading.at(0)[0])
        self.is_random = False
        self.labels: list[Any] = []
        self.hashes: list[bytes] = []
        self.files: dict[int, str | bytes] = {}
        self.shapes: Any = None

    def __len__(self) -> int:
        return self._reading.length

    def survey(self, console: Console) -> None:
        """Read each sample once. Data that draws random numbers, or gives something else the next time, is random."""
        if len(self.hashes) == len(self):
            return
        self.labels, self.hashes = [], []
        with _seeded(0), console.progress(f"Reading {self.kind}", len(self)) as meter:
            before = _random_states()
            for index in range(len(self)):
                inputs, label = self._at(index)
                self._note(index, inputs)
                self.labels.append(label)
                meter.advance(1)
            again = np.linspace(0, len(self) - 1, 0 if self.is_fixed else _READ_AGAIN).astype(int).tolist()
            differs = any(_content(self._at(index)[0]) != self.hashes[index][:16] for index in again)
            self.is_random = not self.is_fixed and (differs or _random_states() != before)

    def _note(self, index: int, inputs: Any) -> None:
        content = _content(inputs)
        self.hashes.append(content + (likeness([inputs]) if isinstance(inputs, Image.Image) else content[:8]))
        if isinstance(inputs, str | bytes):
            self.files[index] = inputs
        elif self.kind == "tensors":
            self.shapes = self.shapes or _shapes(inputs)
            self._check_shapes(index, inputs)
            if not all(part.isfinite().all() for part in tree_leaves(inputs)):
                raise UserError(f"sample {index} holds a number that is not finite.")

    def read(self, index: int, seed: str | None = None) -> Any:
        """With a `seed`, as one view of random data. Otherwise it must be what the survey read."""
        if self.is_fixed:
            return self._at(index)[0]
        with _ONE_READER, _seeded(int(digest(seed)[:8], 16)):
            inputs, label = self._at(index)
        if repr(label) != repr(self.labels[index]):
            raise UserError(f"the label of sample {index} changes from one reading to the next.", "data")
        if seed is None and not self.is_random and _content(inputs) != self.hashes[index][:16]:
            raise UserError(f"sample {index} is not as it was. If the data is random, set this to true.", "data.random")
        if self.kind == "tensors":
            self._check_shapes(index, inputs)
        return inputs

    def _at(self, index: int) -> tuple[Any, Any]:
        inputs, label = self._reading.at(index)
        if (kind := _kind_of(inputs)) != self.kind:
            raise UserError(f"the first sample is one of {self.kind}, and sample {index} one of {kind}.")
        label = label.tolist() if hasattr(label, "tolist") else list(label) if isinstance(label, tuple | set) else label
        return _CONVERTERS[self.kind](inputs), label

    def _check_shapes(self, index: int, inputs: Any) -> None:
        if (own := _shapes(inputs)) != self.shapes:
            fix = "Resize or pad them alike, or give the images or texts themselves."
            raise UserError(f"sample {index} is {own}, and the first {self.shapes}. {fix}")


def _kind_of(inputs: Any) -> Kind:
    if isinstance(inputs, Image.Image | bytes | os.PathLike):
        return "images"
    if isinstance(inputs, str):
        return "images" if inputs.lower().endswith(PICTURE_ENDINGS) and os.path.isfile(inputs) else "texts"  # noqa: PTH113
    if is_array(inputs):
        return "images" if "uint8" in str(inputs.dtype) and is_one_picture(inputs.shape) else "tensors"
    is_listed = isinstance(inputs, tuple | list | np.ndarray) and len(inputs) in (1, 2)
    return "texts" if is_listed and all(isinstance(part, str) for part in inputs) else "tensors"


def _as_image(inputs: Any) -> Image.Image | str | bytes:
    if isinstance(inputs, str | bytes | os.PathLike):
        return inputs if isinstance(inputs, bytes) else os.path.abspath(inputs)  # noqa: PTH100
    return upright_rgb(as_picture(inputs) if is_array(inputs) else inputs.copy())


def _as_texts(inputs: Any) -> tuple[str, ...]:
    return tuple(str(part).strip() for part in ([inputs] if isinstance(inputs, str) else inputs))


def as_tensors(inputs: Any) -> Any:
    """Floats become float32."""
    if isinstance(inputs, Mapping):
        return {name: as_tensors(part) for name, part in inputs.items()}
    try:
        tensor = inputs.detach().cpu() if isinstance(inputs, Tensor) else torch.from_numpy(np.array(inputs))
    except TypeError, ValueError:
        raise UserError(f"{inputs!r:.80} is no image, text, tensor or dict of tensors.") from None
    return (tensor.float() if tensor.is_floating_point() else tensor).as_subclass(Tensor)


_CONVERTERS = {"images": _as_image, "texts": _as_texts, "tensors": as_tensors}


def _shapes(inputs: Any) -> dict[str, list[Any]]:
    """Each tensor's type and shape by its name, which is empty for a lone one."""
    named = inputs if isinstance(inputs, dict) else {"": inputs}
    return {name: [str(part.dtype).removeprefix("torch."), *part.shape] for name, part in named.items()}


def _content(inputs: Any) -> bytes:
    hasher = hashlib.sha256()
    for part in tree_leaves(inputs):
        if isinstance(part, Tensor | Image.Image):
            part = np.ascontiguousarray(part)
            hasher.update(f"{part.shape}{part.dtype}".encode())
        hasher.update(part.encode(errors="replace") + b"\0" if isinstance(part, str) else part)
    return hasher.digest()[:16]


def _random_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:], torch.get_rng_state().numpy().tobytes()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The three generators that transforms draw from, which are then put back."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
