"""Loads batches, ahead of time where there are workers, and puts them on the device."""

import multiprocessing
import pickle
import signal
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils import data
from torch.utils._pytree import tree_map_only

from kdforge.api.data import Split
from kdforge.data.order import in_chunks
from kdforge.runtime.errors import UserError
from kdforge.runtime.hardware import Hardware
from kdforge.user_code.importer import importable_code, make_importable
from kdforge.user_code.sources import Code, is_builtin

_MOST_AHEAD = 4  # batches that wait for the device, and take its memory
_SAMPLE_BATCH = 16


@dataclass(frozen=True)
class Request:
    rows: np.ndarray
    view: int
    specs: Sequence[Any]


class _Batches(data.Dataset):
    def __init__(self, split: Split, for_device: bool) -> None:
        self.split, self.for_device = split, for_device

    def __getitem__(self, request: Request) -> Any:
        load = self.split.for_device if self.for_device else self.split.inputs
        try:
            return load(request.rows, request.view, request.specs) if request.specs else []
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def __getstate__(self) -> tuple[list[Code], bytes]:
        try:
            return importable_code(), cloudpickle.dumps(vars(self))  # a plugin's split may hold lambdas
        except (TypeError, pickle.PicklingError) as error:
            advice = "Have it open such things when it first needs them, or set this to 0."
            raise UserError(f"the data set can't be sent to a worker ({error}). {advice}", "train.workers") from error

    def __setstate__(self, state: tuple[list[Code], bytes]) -> None:
        make_importable(state[0])
        vars(self).update(pickle.loads(state[1]))


class Loader:
    """Serves one list of requests at a time. Its workers live as long as it does."""

    def __init__(self, split: Split, device: torch.device, workers: int) -> None:
        self._split, self._device = split, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._in_flight: deque[torch.cuda.Event] = deque()
        self._requests: list[Request] = []
        self._loader = data.DataLoader(
            _Batches(split, for_device=device.type != "cpu"),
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
        with _starting_workers(self._split) if self._loader.num_workers else nullcontext():
            batches = iter(self._loader)
        for batch, request in zip(batches, requests, strict=True):
            if isinstance(batch, UserError):
                raise batch
            yield self._placed(batch, request.specs) if request.specs and self._device.type != "cpu" else batch

    def _placed(self, loaded: Any, specs: Sequence[Any]) -> list[Any]:
        """On a stream of its own, so that it overlaps the step before."""
        if self._stream is None:
            return self._split.on_device(send_to_device(loaded, self._device), specs)
        main = torch.cuda.current_stream(self._device)
        self._in_flight.append(main.record_event())
        if len(self._in_flight) > _MOST_AHEAD:
            self._in_flight.popleft().synchronize()
        with torch.cuda.stream(self._stream):
            inputs = self._split.on_device(send_to_device(loaded, self._device, non_blocking=True), specs)
        main.wait_stream(self._stream)
        tree_map_only(torch.Tensor, lambda tensor: tensor.record_stream(main), inputs)
        return inputs

    def close(self) -> None:
        """Python's own clean-up at exit would wait for ever, since the workers ignore its SIGTERM."""
        if stop_workers := getattr(self._loader._iterator, "_shutdown_workers", None):
            stop_workers()

    def load_one(self, rows: np.ndarray, specs: Sequence[Any]) -> list[Any]:
        """View 0 of some rows."""
        return next(self.load([Request(rows, 0, specs)]))


class Loaders:
    """A loader for each split, so that its workers start once."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware, self._loaders = hardware, dict[int, Loader]()

    def of(self, split: Split) -> Loader:
        if id(split) not in self._loaders:
            self._loaders[id(split)] = Loader(split, self._hardware.device, self._hardware.workers)
        return self._loaders[id(split)]

    def close(self) -> None:
        for loader in self._loaders.values():
            loader.close()


def sample_batches(split: Split, spec: Any, count: int, device: torch.device) -> Iterator[Any]:
    """Small batches from all over the split, unmixed, and the same each time."""
    loader = Loader(split.unmixed(), device, workers=0)
    rows = np.random.default_rng(0).permutation(len(split))[: count * _SAMPLE_BATCH]
    return (loader.load_one(chunk, [spec])[0] for chunk in in_chunks(rows, _SAMPLE_BATCH))


def first_sample(split: Split, spec: Any, device: torch.device) -> Any:
    return Loader(split, device, workers=0).load_one(np.arange(1), [spec])[0]


@contextmanager
def _starting_workers(split: Split) -> Iterator[None]:
    """A new process imports its parent's main script, which would start a script with no main guard again."""
    own = [name for name in [type(split).__module__] if is_builtin(name.partition(".")[0])]
    multiprocessing.set_forkserver_preload([__name__, *own])  # so that the libraries are imported once for all workers
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_parent(_: int) -> None:
    # Ctrl-C and schedulers signal the whole group, and the parent needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.excepthook = _unless_hung_up


def _unless_hung_up(kind: type[BaseException], *error: Any) -> None:
    """A parent that is stopped while it fetches a batch breaks that connection, which is no fault."""
    if not issubclass(kind, EOFError | ConnectionError):
        sys.__excepthook__(kind, *error)
