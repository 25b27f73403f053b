"""A module's layers without their weights, as Python that builds them again. A module in memory has no other source."""

import base64
import io
from functools import partial
from types import CodeType
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from kdforge import UserError

_MOST_BYTES = 50_000_000
_SOURCE = '''"""Builds the layers of a module that `kdforge.distill` was given. Its weights are in model.safetensors.

LAYERS is a pickle, which can run any code: trust this file only as far as you trust who made it.
"""

import base64
import pickle

LAYERS = b"%s"


def build():
    return pickle.loads(base64.b64decode(LAYERS))
'''


def blueprint_of(module: nn.Module) -> bytes:
    """The same text for the same layers and code, wherever they were defined."""
    pickled = io.BytesIO()
    try:
        _WithoutWeights(pickled, module).dump(module)
    except Exception as error:  # whatever the user's objects raise
        raise UserError(f"can't be saved, since it can't be pickled ({type(error).__name__}: {error}).") from error
    if pickled.tell() > _MOST_BYTES:
        raise UserError(f"holds over {_MOST_BYTES / 1e6:g} MB besides its state dict, or its code uses such globals.")
    return _SOURCE.encode() % base64.b64encode(pickled.getvalue())


class _Zeros:
    def __init__(self, like: Tensor) -> None:
        self._reduced = partial(torch.zeros, dtype=like.dtype), (tuple(like.shape),)

    def __reduce__(self) -> Any:
        return self._reduced


class _WithoutWeights(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, module: nn.Module) -> None:
        super().__init__(file)
        self._saved_apart = set(map(id, module.state_dict(keep_vars=True).values()))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, nn.Parameter) and id(obj) in self._saved_apart:
            return nn.Parameter, (_Zeros(obj), obj.requires_grad)
        if isinstance(obj, Tensor):
            if id(obj) in self._saved_apart:
                return _Zeros(obj).__reduce__()
            return partial(torch.tensor, dtype=obj.dtype), (obj.tolist(),)
        if isinstance(obj, CodeType):  # a notebook names its cells anew in each session
            return self.dispatch_table[CodeType](obj.replace(co_filename="<blueprint>", co_firstlineno=1))
        reduced = super().reducer_override(obj)
        if isinstance(reduced, tuple) and reduced[0].__name__ == "_make_skeleton_class":
            # With its tracking id, loading would overwrite the methods of the user's own class.
            return reduced[0], (*reduced[1][:4], None, *reduced[1][5:]), *reduced[2:]
        return reduced
