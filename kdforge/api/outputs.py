"""What models give and what losses and evaluators take."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kdforge.runtime.errors import UserError

FEATURE_PREFIX = "features."
STAGES = ("stage1", "stage2", "stage3", "stage4")

# Typed as a tensor, so that a loss need not check a part that the dry run has found to be there.
_ABSENT: Any = None


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """A model's outputs for a batch of B samples. A part that the model lacks is None.

    logits: (B, classes). embedding: (B, width). prediction: a dense output, (B, ...). mask: (B, positions), true
    where a position is not padding. features: "stage1" to "stage4", or another name, to a map (B, channels, H, W)
    or a sequence (B, positions, width).
    """

    logits: Tensor = _ABSENT
    embedding: Tensor = _ABSENT
    prediction: Tensor = _ABSENT
    mask: Tensor = _ABSENT
    features: Mapping[str, Tensor] = field(default_factory=dict)

    def get(self, key: str) -> Tensor | None:
        """A part by its key: "logits", "embedding", "features.stage3" and so on."""
        if key.startswith(FEATURE_PREFIX):
            return self.features.get(key.removeprefix(FEATURE_PREFIX))
        return getattr(self, key)


@dataclass(frozen=True, kw_only=True)
class Targets:
    """What is known about each of B samples.

    labels: (B,), -1 where a sample has none. indices: (B,), each sample's row in its split. weights: (B,), how much
    each label counts. A mixed sample is `mix` (B,) parts of its own label and the rest of `mixed_labels` (B,).
    truth: (B, ...), what a dense `prediction` should be.
    """

    labels: Tensor = _ABSENT
    indices: Tensor = _ABSENT
    weights: Tensor = _ABSENT
    mixed_labels: Tensor = _ABSENT
    mix: Tensor = _ABSENT
    truth: Tensor = _ABSENT

    @property
    def labelled(self) -> Tensor:
        return self.labels >= 0

    def to(self, device: torch.device) -> Targets:
        parts = {part.name: getattr(self, part.name) for part in fields(self)}
        return replace(self, **{k: v.to(device, non_blocking=True) for k, v in parts.items() if v is not None})


Fetch = Callable[[str], Tensor | None]


class _LazyFeatures(Mapping[str, Tensor]):
    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch

    def __getitem__(self, name: str) -> Tensor:
        feature = self._fetch(FEATURE_PREFIX + name)
        if feature is None:
            raise KeyError(name)
        return feature

    def __iter__(self) -> Iterator[str]:
        return (name for name in STAGES if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class LazyOutputs(Outputs):
    """Outputs whose parts are fetched when they are first read, which is how the core learns what is needed."""

    _fetch: Fetch

    def __init__(self, fetch: Fetch) -> None:
        object.__setattr__(self, "_fetch", cache(fetch))
        object.__setattr__(self, "features", _LazyFeatures(self._fetch))

    def __getattribute__(self, name: str) -> Any:
        if name in ("logits", "embedding", "prediction", "mask"):
            return self._fetch(name)
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return "Outputs(...)"


def only(tensors: Mapping[str, Tensor | None], role: str) -> Outputs:
    """Outputs that hold what the dry run saw being read, and refuse the rest."""

    def fetch(key: str) -> Tensor | None:
        if key not in tensors:
            raise UserError(
                f"the {role}'s {key} was read during the run but not in the dry run before it. "
                f'Declare it on the loss or evaluator: @kdforge.declare(reads=["{role}.{key}"]).'
            )
        return tensors[key]

    return LazyOutputs(fetch)
