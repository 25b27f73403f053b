"""The student's outputs as the losses get them: cut from its graph, and gathered only where a loss needs that."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from kdforge.runtime.hardware import Hardware
from kdforge.runtime.tensors import rows_of, values_of, with_values


class LossInputs:
    """`whole` gathers, so every process must ask it for the same keys in the same order."""

    def __init__(self, local: Mapping[str, Tensor], counts: Sequence[int], hardware: Hardware) -> None:
        self._local, self._counts, self._hardware = local, counts, hardware
        self.own_rows = slice(sum(counts[: hardware.rank]), sum(counts[: hardware.rank + 1]))
        self._leaves: list[tuple[str, Tensor, Tensor, slice]] = []

    def whole(self, key: str) -> Tensor:
        return self._leaf(key, self._hardware.gather(self._local[key], self._counts), self.own_rows)

    def own(self, key: str) -> Tensor:
        return self._leaf(key, self._local[key], slice(None))

    def _leaf(self, key: str, part: Tensor, own_rows: slice) -> Tensor:
        values = values_of(part).detach().requires_grad_(part.is_floating_point())
        self._leaves.append((key, part, values, own_rows))
        return with_values(part, values)

    def gradient_sums(self) -> Iterator[Tensor]:
        return (values.grad.sum() for _, _, values, _ in self._leaves if values.grad is not None)

    def own_gradients(self) -> dict[str, Tensor]:
        """For this process's rows. DDP averages over the processes, but their rows' gradients should add up."""
        sums: dict[str, Tensor] = {}
        for key, part, values, own_rows in self._leaves:
            if values.grad is not None:
                gradient = values_of(rows_of(with_values(part, values.grad), own_rows)) * self._hardware.world_size
                sums[key] = sums[key] + gradient if key in sums else gradient
        return {
            key: with_values(part, sums[key] if key in sums else torch.zeros_like(values_of(part)))
            for key, part in self._local.items()
            if part.is_floating_point()
        }
