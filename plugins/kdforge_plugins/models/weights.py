"""Reads a user's checkpoint, as data only, and loads it strictly."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from kdforge import UserError
from kdforge_plugins.datasets.rows import some

State = dict[str, Tensor]

_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module", "weights")
_WRAPPERS = re.compile(r"^(module\.)+|_orig_mod\.")


def read_state(path: Path) -> State:
    """The tensors in a safetensors or PyTorch file, out of the nesting and prefixes that training scripts add."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts save their arguments
            saved: Any = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is no plain checkpoint: it is damaged, or holds Python objects, and loading those could run code. "
            "Save model.state_dict() alone.",
            "weights",
        ) from error
    except (OSError, EOFError, IndexError, KeyError, RuntimeError, ValueError, SafetensorError) as error:
        raise UserError(f"can't read {path} as safetensors or a PyTorch state dict: {error!r}", "weights") from error
    while isinstance(saved, Mapping) and (nest := next((n for n in _NESTS if isinstance(saved.get(n), Mapping)), None)):
        saved = saved[nest]
    state = (
        {key: value for key, value in saved.items() if isinstance(value, Tensor)} if isinstance(saved, Mapping) else {}
    )
    if not state:
        found = f" Its keys are {some(map(str, saved))}." if isinstance(saved, Mapping) else ""
        raise UserError(f"{path} holds no tensors at the top or under {', '.join(_NESTS)}.{found}", "weights")
    return state


def without_prefixes(state: State, network: nn.Module) -> State:
    """Also drops a prefix that every key has and the network lacks, such as a Lightning module's "model."."""
    expected = network.state_dict().keys()
    if not state.keys() <= expected:
        state = {_WRAPPERS.sub("", key): value for key, value in state.items()}
    trimmed = state
    while not trimmed.keys() & expected:
        if len({key.partition(".")[0] for key in trimmed}) > 1 or not all("." in key for key in trimmed):
            return state
        trimmed = {key.partition(".")[2]: value for key, value in trimmed.items()}
    return trimmed


def load_strictly(network: nn.Module, state: State, path: Path, optional: str = "") -> None:
    """Only keys under the module `optional`, and batch norms' step counts, may be missing."""
    expected = network.state_dict()
    may_lack = (
        key for key in expected if key.endswith("num_batches_tracked") or (optional and key.startswith(f"{optional}."))
    )
    faults = {
        "missing": sorted(expected.keys() - state.keys() - set(may_lack)),
        "unexpected": sorted(state.keys() - expected.keys()),
        "of another shape": [
            f"{key} is {tuple(value.shape)}, not {tuple(expected[key].shape)}"
            for key, value in state.items()
            if key in expected and value.shape != expected[key].shape
        ],
    }
    if listing := "".join(f"\n  {kind}: {some(keys, 20)}" for kind, keys in faults.items() if keys):
        raise UserError(f"{path} doesn't fit this model. Check `model` and `size`.{listing}", "weights")
    network.load_state_dict(state, strict=False)
