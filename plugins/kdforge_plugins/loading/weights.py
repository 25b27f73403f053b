"""Reads a user's checkpoint, as data only, and loads it strictly."""

import argparse
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from kdforge import ModelContext, UserError, load_state, suggest
from kdforge_plugins.tables.rows import some

State = dict[str, Tensor]

_AVERAGED = ("state_dict_ema", "model_ema", "params_ema")  # which timm and BasicSR take first too
_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module", "weights", "params")
_OF_TRAINING = re.compile(r"(?i)[^.]*(criterion|loss|metric)[^.]*\.|n_averaged$|(aux[12]|AuxLogits)\.")
_NUMPY = (
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)
_DEEPEST = 4


@dataclass(eq=False, repr=False, kw_only=True)
class Checkpointed:
    weights: Annotated[Path | None, "a safetensors or PyTorch file to start from"] = None
    weights_entry: Annotated[str | None, "the name in it that the weights lie under; unset: found"] = None

    def state_for(self, network: nn.Module, context: ModelContext) -> State:
        return read_state(self.weights, network, self.weights_entry, context) if self.weights else {}


class _Inert:
    """Stands in for any object beside the weights, so that none of its code is run."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


class _InertMapping:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _InertList:
    def __new__(cls, *_: object) -> Any:
        return []


def _stand_in(name: str) -> tuple[type, str]:
    """torch's reader fills only real dicts and lists."""
    kind = name.rpartition(".")[2].lower()
    if re.search("(dict|cfgnode|munch)$", kind):
        return _InertMapping, name
    return _InertList if kind in ("deque", "list") else _Inert, name


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":
                return load_file(path)
        others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else _NUMPY
        allowed: list[Any] = [argparse.Namespace, *(_stand_in(name) for name in others if name != "argparse.Namespace")]
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is no plain checkpoint: it is damaged, or holds Python objects, and loading those could run code. "
            "Save model.state_dict() alone.",
            "weights",
        ) from error
    except (OSError, EOFError, LookupError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
        raise UserError(f"can't read {path} as safetensors or a PyTorch state dict: {error!r}", "weights") from error


def _flattened(saved: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Nesting is written as dots, so it is one more prefix."""
    for key, value in saved.items() if isinstance(saved, Mapping) and depth < _DEEPEST else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)


def read_state(path: Path, network: nn.Module, entry: str | None, context: ModelContext) -> State:
    """The tensors for `network`, out of the nesting and prefixes that training scripts add."""
    saved, expected = _read(path), network.state_dict().keys()
    if not (every := {re.sub(r"_orig_mod\.", "", key): value for key, value in _flattened(saved)}):
        found = f" Its keys are {some(map(str, saved))}." if isinstance(saved, Mapping) else ""
        advice = "Loading a whole pickled model could run code, so save model.state_dict() alone."
        raise UserError(f"{path} holds no named tensors.{found} {advice}", "weights")
    fitting = Counter(key[:at] for key in every for at in _starts(key) if key[at:] in expected)
    whole = [prefix for prefix, count in fitting.items() if count == max(fitting.values())]
    prefix = _chosen(whole, fitting, entry, path, context) if whole else _usual_nest(every)
    state = {key.removeprefix(prefix): value for key, value in every.items() if key.startswith(prefix)}
    state = {key: value for key, value in state.items() if key in expected or not _OF_TRAINING.match(key)}
    left = {_branch(key, prefix) for key in every if not (key.startswith(prefix) and key[len(prefix) :] in state)}
    if whole and (prefix or left):
        taken = f'"{prefix[:-1]}"' if prefix else "the model's weights"
        context.console.note(
            f"Taking {taken} from {path.name}" + f", and leaving {some(sorted(left), 5)}" * bool(left) + "."
        )
    return state


def _branch(key: str, prefix: str) -> str:
    """The key as far as the first name in which it parts from the prefix."""
    return next((key[: at - 1] for at in _starts(key)[1:] if not prefix.startswith(key[:at])), key)


def _starts(key: str) -> list[int]:
    return [0, *(dot.end() for dot in re.finditer(r"\.", key))]


def _usual_nest(every: State) -> str:
    """Where nothing fits, the keys to list as unexpected."""
    return next((f"{nest}." for nest in _NESTS if any(key.startswith(f"{nest}.") for key in every)), "")


def _chosen(whole: list[str], fitting: Collection[str], entry: str | None, path: Path, context: ModelContext) -> str:
    """Of the prefixes under which the network's keys are found."""
    if entry is not None:
        named = [prefix for prefix in sorted(fitting, key=len) if f".{entry}.".replace("..", ".") in f".{prefix}"]
        if not named:
            hint = suggest(entry, [prefix[:-1] for prefix in whole])
            raise UserError(f'{path} holds no such weights under "{entry}". {hint}', "weights_entry")
        return next((prefix for prefix in named if prefix in whole), named[0])
    if len(whole) == 1:
        return whole[0]
    # A run that began before averaged weights were preferred has no such choice, and goes on with the plain ones.
    nests = (*_AVERAGED, *_NESTS) if context.choose("averaged weights first", lambda: True) else _NESTS
    usual = [prefix for prefix in whole if set(prefix.split(".")[:-1]) <= set(nests)]
    if not usual:
        names = some(f'"{prefix[:-1]}"' for prefix in whole)
        raise UserError(f"{path} holds several such models: {names}. Name one here.", "weights_entry")
    return min(usual, key=lambda prefix: [nests.index(name) for name in prefix.split(".")[:-1]] or [len(nests)])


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
    load_state(network, state, strict=False)
