"""What models give and what losses and evaluators take."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from kdforge.runtime.errors import UserError

FEATURE_PREFIX, EXTRA_PREFIX = "features.", "extras."
STAGES = ("stage1", "stage2", "stage3", "stage4")

# Typed as a tensor, so that a loss need not check a part that the dry run has found to be there.
_ABSENT: Any = None


@dataclass(frozen=True, kw_only=True)
class Outputs:
    """A model's outputs for a batch of B samples. A part that the model lacks is None.

    logits: (B, classes). embedding: (B, width). prediction: a dense output, (B, ...). mask: (B, positions), true
    where a position is not padding. features: "stage1" to "stage4", or another name, to a map (B, channels, H, W)
    or a sequence (B, positions, width). extras: any other parts by name, (B, ...). One whose length varies by sample,
    such as boxes, is a `torch.nested` tensor of the jagged layout.
    """

    logits: Tensor = _ABSENT
    embedding: Tensor = _ABSENT
    prediction: Tensor = _ABSENT
    mask: Tensor = _ABSENT
    features: Mapping[str, Tensor] = field(default_factory=dict)
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Mapping[str, Tensor]) -> Outputs:
        """From parts by their keys."""
        named: dict[str, Any] = {"features": {}, "extras": {}}
        for key, part in parts.items():
            group, dot, name = key.partition(".")
            (named[group] if dot else named)[name or group] = part
        return Outputs(**named)

    def get(self, key: str) -> Tensor | None:
        """A part by its key: "logits", "embedding", "features.stage3", "extras.boxes" and so on."""
        if key.startswith(FEATURE_PREFIX):
            return self.features.get(key.removeprefix(FEATURE_PREFIX))
        if key.startswith(EXTRA_PREFIX):
            return self.extras.get(key.removeprefix(EXTRA_PREFIX))
        return getattr(self, key)


@dataclass(frozen=True, kw_only=True)
class Targets:
    """What is known about each of B samples.

    labels: (B,), -1 where a sample has none. indices: (B,), each sample's row in its split. weights: (B,), how much
    each label counts. A mixed sample is `mix` (B,) parts of its own label and the rest of `mixed_labels` (B,).
    truth: (B, ...), what a dense `prediction` should be, or logits that are no single class. extras: as for `Outputs`.
    """

    labels: Tensor = _ABSENT
    indices: Tensor = _ABSENT
    weights: Tensor = _ABSENT
    mixed_labels: Tensor = _ABSENT
    mix: Tensor = _ABSENT
    truth: Tensor = _ABSENT
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def labelled(self) -> Tensor:
        """By the labels, or where there are none, by a `truth` that isn't all NaN."""
        return self.labels >= 0 if self.labels is not None else ~self.truth.isnan().flatten(1).all(1)

    def to(self, device: torch.device) -> Targets:
        return replace(self, **tree_map_only(Tensor, lambda part: part.to(device, non_blocking=True), vars(self)))


Fetch = Callable[[str], Tensor | None]

Keys = Mapping[str, bool]
"""The outputs of a model that are read, and for each whether the model has it."""


def present(keys: Keys) -> list[str]:
    return sorted(key for key, exists in keys.items() if exists)


class _LazyParts(Mapping[str, Tensor]):
    """Any name can be asked for, but only the `usual` ones can be listed."""

    def __init__(self, fetch: Fetch, prefix: str, usual: tuple[str, ...]) -> None:
        self._fetch, self._prefix, self._usual = fetch, prefix, usual

    def __getitem__(self, name: str) -> Tensor:
        part = self._fetch(self._prefix + name)
        if part is None:
            raise KeyError(name)
        return part

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._usual if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class LazyOutputs(Outputs):
    """Outputs whose parts are fetched when they are first read, which is how the core learns what is needed."""

    _fetch: Fetch

    def __init__(self, fetch: Fetch) -> None:
        object.__setattr__(self, "_fetch", cache(fetch))
        object.__setattr__(self, "features", _LazyParts(self._fetch, FEATURE_PREFIX, STAGES))
        object.__setattr__(self, "extras", _LazyParts(self._fetch, EXTRA_PREFIX, ()))

    def __getattribute__(self, name: str) -> Any:
        if name in ("logits", "embedding", "prediction", "mask"):
            return self._fetch(name)
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return "Outputs(...)"


def only(keys: Keys, fetch: Fetch, role: str) -> Outputs:
    """Outputs that hold what the dry run saw being read, and refuse the rest."""

    def checked(key: str) -> Tensor | None:
        if key not in keys:
            raise UserError(
                f"the {role}'s {key} was read during the run but not in the dry run before it. "
                f'Declare it on the loss or evaluator: @kdforge.declare(reads=["{role}.{key}"]).'
            )
        return fetch(key) if keys[key] else None

    return LazyOutputs(checked)
