"""Supplies a teacher's outputs for the batches of one split."""

import math
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kdforge.api.data import Split
from kdforge.api.models import Teacher
from kdforge.api.outputs import LazyOutputs, Outputs, only
from kdforge.data.loader import Loader, Request, first_sample
from kdforge.runtime.console import Console, Meter
from kdforge.runtime.errors import RunError
from kdforge.runtime.files import digest
from kdforge.runtime.hardware import Hardware
from kdforge.teacher.frozen import FrozenModel
from kdforge.teacher.store import Entry, Layout, Shelf

Keys = Mapping[str, bool]
"""The outputs of a model that are read, and for each whether the model has it."""

_SPARE_DISK_BYTES = 1e9  # left for checkpoints
_WRITTEN_ROUNDS, _WRITTEN_BYTES = 16, 2**28  # the most that wait to be written


def present(keys: Keys) -> list[str]:
    return sorted(key for key, exists in keys.items() if exists)


def as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


@dataclass
class OutputCache:
    """One model's outputs on one split, in the store."""

    frozen: FrozenModel
    split: Split
    keys: list[str]
    root: Path
    hardware: Hardware
    _verified: dict[tuple[str, int], bytes] = field(default_factory=dict)

    @property
    def entry(self) -> Entry:
        folder = self.root / digest(self.frozen.fingerprint, self.split.fingerprint)
        return Entry(folder, self.frozen.model.name, len(self.split), self.frozen.block)

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """From one of this split's own samples: another split's may have another shape."""
        if not self.keys:
            return {}
        parts = self.frozen(first_sample(self.split, self.frozen.model.input_form, self.hardware.device), self.keys)
        return {key: Layout(tuple(part.shape[1:]), part.dtype) for key, part in parts.items()}

    @property
    def view_bytes(self) -> int:
        return len(self.split) * sum(layout.row_bytes for layout in self.layouts.values())

    def begun(self, view: int) -> bool:
        return all(self.entry.path(key, view).exists() for key in self.keys)

    def open(self, view: int) -> dict[str, Shelf]:
        return {key: self.entry.shelf(key, view, self.layouts[key]) for key in self.keys}

    def missing(self, view: int, shelves: dict[str, Shelf], rows: np.ndarray | None = None) -> np.ndarray:
        """The blocks that hold `rows` and that some machine lacks."""
        count = math.ceil(len(self.split) / self.frozen.block)
        blocks = np.arange(count) if rows is None else np.unique(rows // self.frozen.block)
        lacking = np.zeros(len(blocks), bool)
        for key, shelf in shelves.items():
            checksums = shelf.checksums.tobytes()
            if self._verified.get((key, view)) != checksums:  # each file is read through once a run
                absent = np.array([not shelf.has(block) for block in blocks.tolist()], bool)
                lacking |= absent
                if rows is None and not absent.any():
                    self._verified[key, view] = checksums
        return blocks[self.hardware.all_reduce_max(lacking)]

    def fill(self, view: int, shelves: dict[str, Shelf], blocks: np.ndarray, loader: Loader, meter: Meter) -> None:
        """The processes take a block each in turn. One on each machine writes all, as they need not share a disk."""
        size, world_size, rank = self.frozen.block, self.hardware.world_size, self.hardware.rank
        every_row = np.arange(len(self.split))
        rounds = [blocks[start : start + world_size].tolist() for start in range(0, len(blocks), world_size)]
        specs = [self.frozen.model.input_form]
        requests = [Request(every_row[turn[rank % len(turn)] * size :][:size], view, specs) for turn in rounds]
        round_bytes = world_size * size * sum(layout.row_bytes for layout in self.layouts.values())
        at_once = int(np.clip(_WRITTEN_BYTES // round_bytes, 1, _WRITTEN_ROUNDS))
        computed: list[tuple[str, int, Tensor]] = []
        try:
            for number, (turn, (inputs,)) in enumerate(zip(rounds, loader.load(requests), strict=True), 1):
                counts = [len(every_row[block * size :][:size]) for block in turn] + [0] * (world_size - len(turn))
                done_by_another_run = world_size == 1 and all(shelf.has(turn[0]) for shelf in shelves.values())
                for key, part in ({} if done_by_another_run else self.frozen(inputs, self.keys)).items():
                    computed += zip(repeat(key), turn, self.hardware.gather(part, counts).split(counts), strict=False)
                if number % at_once == 0:
                    due, computed = computed, []
                    self._write(shelves, due)
                meter.advance(sum(counts))
        finally:  # an interrupted fill keeps what it has done
            self._write(shelves, computed)
        self.hardware.wait_for_all()

    def _write(self, shelves: dict[str, Shelf], computed: list[tuple[str, int, Tensor]]) -> None:
        """Several blocks at once, since each call waits for the device and takes a lock."""
        for key, _, values in computed:
            if not values.isfinite().all():
                raise RunError(
                    f'the teacher\'s {key} is not finite. Check its weights, or set train.precision = "fp32".'
                )
        if self.hardware.is_local_main and computed:
            with self.entry.lock():
                for key, block, values in computed:
                    shelves[key].write(block, values)

    def ensure(
        self, views: Iterable[int], loader: Loader, console: Console, title: str, rows: np.ndarray | None = None
    ) -> None:
        """Compute and store whatever these views lack."""
        gaps = {}
        for view in views:
            shelves = self.open(view)
            gaps[view] = self.missing(view, shelves, rows)
            close(shelves)
        size = self.frozen.block
        total = sum(int(np.minimum(size, len(self.split) - blocks * size).sum()) for blocks in gaps.values())
        if total:
            with console.progress(title, total) as meter:
                for view, blocks in gaps.items():
                    shelves = self.open(view)
                    self.fill(view, shelves, blocks, loader, meter)
                    close(shelves)


def close(shelves: dict[str, Shelf]) -> None:
    for shelf in shelves.values():
        shelf.close()


def why_not_stored(stores: Sequence[OutputCache], views: Sequence[int], budget_gb: float) -> str:
    """Empty if these views fit the budget and the disk."""
    needed = sum(store.view_bytes for store in stores) * len(views)
    if needed > budget_gb * 1e9:
        return f"its outputs would take {needed / 1e9:.3g} GB, and teacher.cache_gb is {budget_gb:g}"
    if new := needed - sum(store.view_bytes * sum(map(store.begun, views)) for store in stores):
        root = stores[0].root
        root.mkdir(parents=True, exist_ok=True)
        if new + min(new, _SPARE_DISK_BYTES) > shutil.disk_usage(root).free:
            return f"its outputs would take {new / 1e9:.3g} GB more, which would fill the disk at {root}"
    return ""


class TeacherOutputs:
    """Gives the teacher's outputs for a whole batch: from the store if the view is there, or else computed live."""

    def __init__(
        self,
        teacher: Teacher | None,
        stores: list[OutputCache],
        keys: Sequence[Keys],
        hardware: Hardware,
        console: Console,
    ) -> None:
        self._teacher, self.stores, self._keys = teacher, stores, keys
        self._hardware, self._console = hardware, console
        self._planned: set[int] = set()
        self._unread: dict[int, dict[str, Shelf]] = {n: {} for n, store in enumerate(stores) if not store.keys}
        self._open = dict(self._unread)

    def store(self, views: Sequence[int], budget_gb: float, loader: Loader, title: str) -> None:
        """Fill the store with these views, if they fit."""
        reason = why_not_stored(self.stores, views, budget_gb)
        if self._hardware.all_reduce_max(np.array([bool(reason)]))[0]:
            self._console.note(f"The teacher runs live: {reason or 'its outputs would fill the disk of a machine'}.")
            return
        self._planned = set(views)
        for store in self.stores:
            if store.keys:
                store.ensure(views, loader, self._console, title)

    def begin(self, view: int, loader: Loader) -> list[Any]:
        """Turn to a view. Returns the input forms of the models that must run live."""
        self._open = dict(self._unread)
        for number, store in enumerate(self.stores):
            if not store.keys:
                continue
            if view in self._planned or not self._hardware.all_reduce_max(np.array([not store.begun(view)]))[0]:
                shelves = store.open(view)
                gaps = store.missing(view, shelves)
                if len(gaps) and view in self._planned:  # cleared or damaged since the fill
                    with self._console.progress("Teacher", len(gaps) * store.frozen.block) as meter:
                        store.fill(view, shelves, gaps, loader, meter)
                if not len(gaps) or view in self._planned:
                    self._open[number] = shelves
                close(shelves)  # the maps stay readable
        return self.live_specs()

    def live_specs(self) -> list[Any]:
        return [store.frozen.model.input_form for n, store in enumerate(self.stores) if n not in self._open]

    def outputs(self, rows: np.ndarray, live_inputs: Sequence[Any], counts: Sequence[int]) -> Outputs:
        """`rows` is the whole batch, and `live_inputs` this process's share of it."""
        teacher, live, sources = self._teacher, iter(live_inputs), []
        for number, (store, keys) in enumerate(zip(self.stores, self._keys, strict=True)):
            if number in self._open:
                parts = {key: shelf.read(rows) for key, shelf in self._open[number].items()}
            else:
                parts = {
                    key: self._hardware.gather(part, counts)
                    for key, part in store.frozen(next(live), store.keys).items()
                }
            parts = {key: as_float32(self._hardware.place(part)) for key, part in parts.items()}
            sources.append(only(dict.fromkeys(keys) | parts, "teacher"))
        return LazyOutputs(lambda key: teacher.output(key, sources)) if teacher else Outputs()
