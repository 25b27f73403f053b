"""Loads batches, ahead of time where there are workers, and puts them on the device."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils import data

from kdforge.errors import UserError
from kdforge.parts.data import Split


@dataclass(frozen=True)
class Request:
    rows: np.ndarray
    view: int
    forms: Sequence[Any]


class _Batches(data.Dataset):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, request: Request) -> list[Any] | UserError:
        try:
            return self.split.inputs(request.rows, request.view, request.forms) if request.forms else []
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback


class Loader:
    """Serves one list of requests at a time. Its workers live as long as it does."""

    def __init__(self, split: Split, device: torch.device, workers: int) -> None:
        self._device = device
        self._requests: list[Request] = []
        self._loader = data.DataLoader(
            _Batches(split),
            batch_size=None,
            sampler=self._requests,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            worker_init_fn=_leave_signals_to_the_parent,
            generator=torch.Generator(),  # or else it draws from the global one
        )

    def load(self, requests: Sequence[Request]) -> Iterator[list[Any]]:
        self._requests[:] = requests
        for batch in self._loader:
            if isinstance(batch, UserError):
                raise batch
            yield send_to_device(batch, self._device, non_blocking=True)

    def close(self) -> None:
        """Python's own clean-up at exit would wait for ever, since the workers ignore its SIGTERM."""
        if stop_workers := getattr(self._loader._iterator, "_shutdown_workers", None):
            stop_workers()

    def load_one(self, rows: np.ndarray, forms: Sequence[Any]) -> list[Any]:
        """View 0 of some rows."""
        return next(self.load([Request(rows, 0, forms)]))


def first_sample(split: Split, form: Any, device: torch.device) -> Any:
    return Loader(split, device, workers=0).load_one(np.arange(1), [form])[0]


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_parent(_: int) -> None:
    # Ctrl-C and schedulers signal the whole group, and the parent needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
