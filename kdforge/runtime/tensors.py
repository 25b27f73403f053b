"""Tensor plumbing. A part whose length varies by sample is a nested tensor of the jagged layout."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


def load_state(module: nn.Module, state: Mapping[str, Tensor], strict: bool = True) -> None:
    """A plain dict lacks the version of each module's layout, and some modules refuse to load without one."""
    versioned: Any = OrderedDict(state)
    versioned._metadata = getattr(module.state_dict(), "_metadata", None)
    module.load_state_dict(versioned, strict)


def bytes_of(tensor: Tensor) -> memoryview:
    return values_of(tensor).detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def count_of(batch: Any) -> int:
    return len(tree_leaves(batch)[0])


def rows_of(batch: Any, rows: slice) -> Any:
    """Of a tensor, or of each in a dict or a tuple."""

    def taken(tensor: Tensor) -> Tensor:
        if not tensor.is_nested:
            return tensor[rows]
        lengths, (first, last, _) = lengths_of(tensor), rows.indices(len(tensor))
        return jagged(values_of(tensor)[lengths[:first].sum() : lengths[:last].sum()], lengths[rows])

    return tree_map_only(Tensor, taken, batch)


def concatenated(parts: Sequence[Tensor]) -> Tensor:
    values = torch.cat(list(map(values_of, parts)))
    return jagged(values, torch.cat(list(map(lengths_of, parts)))) if parts[0].is_nested else values


def jagged(values: Tensor, lengths: Tensor) -> Tensor:
    offsets = F.pad(lengths.to(values.device).cumsum(0), (1, 0))
    return torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=max(lengths.tolist(), default=0))


def values_of(tensor: Tensor) -> Tensor:
    """A jagged tensor's samples end to end, or a plain tensor itself."""
    return tensor.contiguous().values() if tensor.is_nested else tensor


def lengths_of(tensor: Any) -> Tensor:
    return tensor.contiguous().offsets().diff()


def with_values(tensor: Tensor, values: Tensor) -> Tensor:
    """The inverse of `values_of`."""
    return jagged(values, lengths_of(tensor)) if tensor.is_nested else values
