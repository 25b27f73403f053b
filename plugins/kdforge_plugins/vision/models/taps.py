"""Reads what a network's modules take and give, and leaves no hook on it afterwards."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from kdforge_plugins.vision.models.tracing import first_tensor


class Taps:
    """`watched` gathers the paths that were ever read. A path that names no module gives nothing."""

    def __init__(self) -> None:
        self.watched: set[str] = set()
        self._taps: dict[str, _Tap] = {}

    def run[Result](
        self, net: nn.Module, run: Callable[[], Result], inputs: Mapping[str, str], outputs: Mapping[str, str]
    ) -> tuple[Result, dict[str, Tensor]]:
        """What `run` gives, and by their keys the `inputs` and `outputs` of the modules at these paths."""
        if not (inputs or outputs):
            return run(), {}
        tables = self._attach(net, inputs, outputs)
        try:
            result = run()
        finally:
            seen = self._detach(tables)
        return result, seen

    @torch.compiler.disable
    def _attach(self, net: nn.Module, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> dict[str, Any]:
        """Straight into torch's tables: a handle has a new number each time, for which a graph is compiled again."""
        tables = {}
        for paths, table in ((inputs, "_forward_pre_hooks"), (outputs, "_forward_hooks")):
            for key, path in paths.items():
                with suppress(AttributeError):
                    tables[key] = getattr(net.get_submodule(path), table)
                    tables[key][f"kdforge {key}"] = self._taps.setdefault(key, _Tap())
                    self.watched.add(path)
        return tables

    @torch.compiler.disable
    def _detach(self, tables: dict[str, Any]) -> dict[str, Tensor]:
        seen = {}
        for key, table in tables.items():
            tap = table.pop(f"kdforge {key}")
            if tap.seen is not None:
                seen[key], tap.seen = tap.seen, None
        return seen


class _Tap:
    seen: Tensor | None = None

    def __call__(self, _: nn.Module, *given_and_result: Any) -> None:
        if (tensor := first_tensor(given_and_result[-1])) is not None:
            self.seen = tensor.clone()  # a later in-place ReLU or dropout would overwrite it
