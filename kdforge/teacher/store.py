"""A teacher's outputs on disk: a folder for each model and way of making views, and in it one for each output and view.

Each sample is found by its own key, so data that has grown costs the teacher only what is new.
"""

import json
import math
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kdforge.api.data import Split
from kdforge.data.loader import Loader, Request, first_sample
from kdforge.data.order import in_chunks
from kdforge.runtime.console import Console, Meter
from kdforge.runtime.errors import RunError
from kdforge.runtime.files import digest, replacing
from kdforge.runtime.hardware import Hardware
from kdforge.runtime.shards import Shards
from kdforge.runtime.tensors import bytes_of, concatenated, jagged, lengths_of, values_of
from kdforge.teacher.frozen import FrozenModel

_SPARE_DISK_BYTES = 1e9  # left for checkpoints
_SHARD_ROUNDS, _SHARD_BYTES = 16, 2**28  # the most that wait to be written


@dataclass(frozen=True)
class Layout:
    """The shape of one sample's output, and the type that it is stored in. A jagged one's length is just an example."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_jagged: bool

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def encoded(self, batch: Tensor) -> list[np.ndarray]:
        """Each sample's bytes."""
        flat = np.asarray(bytes_of(batch.to(self.dtype)))
        if not self.is_jagged:
            return list(flat.reshape(len(batch), -1))
        ends = lengths_of(batch).cumsum(0).cpu().numpy() * math.prod(self.shape[1:]) * self.dtype.itemsize
        return np.split(flat, ends[:-1])

    def decoded(self, samples: list[np.ndarray]) -> Tensor:
        sizes = [len(sample) // self.dtype.itemsize for sample in samples]
        values = torch.empty(sum(sizes), dtype=self.dtype)
        np.concatenate(samples, out=values.view(torch.uint8).numpy())
        if not self.is_jagged:
            return values.view(len(samples), *self.shape)
        return jagged(values.view(-1, *self.shape[1:]), torch.tensor(sizes) // math.prod(self.shape[1:]))


@dataclass(frozen=True)
class CachedOutput:
    """One output of one view. `places` has each row's place in the shards, or -1."""

    layout: Layout
    shards: Shards
    places: np.ndarray

    def read(self, rows: np.ndarray) -> Tensor:
        if (places := self.places[rows]).min() < 0:
            raise RunError("the teacher's outputs were removed from the cache as they were stored.", resumable=True)
        return self.layout.decoded(self.shards.flat_at(places))


CachedView = dict[str, CachedOutput]
_Computed = list[tuple[np.ndarray, dict[str, Tensor]]]  # each round's rows and outputs


@dataclass
class OutputCache:
    """The outputs that `keys` names, of one model on one split."""

    frozen: FrozenModel
    split: Split
    keys: list[str]
    root: Path
    hardware: Hardware
    _checked: dict[Path, set[Path]] = field(default_factory=dict)
    _complete: set[Path] = field(default_factory=set)

    @cached_property
    def folder(self) -> Path:
        return self.root / digest(self.frozen.fingerprint, self.split.cache_keys(0)[0])

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """From one of this split's own samples: another split's may have another shape."""
        if not self.keys:
            return {}
        parts = self.frozen(first_sample(self.split, self.frozen.model.input_form, self.hardware.device), self.keys)
        return {key: Layout(tuple(part.unbind()[0].shape), part.dtype, part.is_nested) for key, part in parts.items()}

    @property
    def view_bytes(self) -> int:
        return len(self.split) * sum(layout.row_bytes for layout in self.layouts.values())

    def lacking_bytes(self, view: int) -> int:
        return sum(output.layout.row_bytes * int((output.places < 0).sum()) for output in self.open(view).values())

    def open(self, view: int) -> CachedView:
        return {key: self._open(key, view) for key in self.keys}

    def _open(self, key: str, view: int) -> CachedOutput:
        """Each shard that holds one of the rows is read through once a run. Those of other data sets are not."""
        folder = self._folder_of(key, view)
        paths, checked = Shards.paths_in(folder), self._checked.setdefault(folder, set())
        shards = Shards(checked if folder in self._complete and checked <= paths else paths)
        places = shards.places(self.split.cache_keys(view)[1]) if paths else np.full(len(self.split), -1)
        needed = shards.paths_at(places)
        checked.update(list(filter(Shards.check, needed - checked)))
        if not needed <= checked:
            return self._open(key, view)
        (self._complete.add if places.min() >= 0 else self._complete.discard)(folder)
        return CachedOutput(self.layouts[key], shards, places)

    def _folder_of(self, key: str, view: int) -> Path:
        return self.folder / f"view{view}-{digest(key)[:12]}"

    def missing(self, cached: CachedView) -> np.ndarray:
        """For each row, whether some machine lacks it."""
        return self.hardware.all_reduce_max(np.any([output.places < 0 for output in cached.values()], 0))

    def ensure(
        self, views: Iterable[int], loader: Loader, console: Console, title: str, rows: np.ndarray | None = None
    ) -> None:
        """Compute and store whatever these views lack, of these rows or of all."""
        with replacing(self.folder / "about.json") as draft:  # its time is the entry's last use
            draft.write_text(json.dumps({"model": self.frozen.model.name, "samples": len(self.split)}))
        gaps = {view: np.flatnonzero(self.missing(self.open(view))) for view in views}
        gaps = {view: gap if rows is None else np.intersect1d(gap, rows) for view, gap in gaps.items()}
        if total := sum(map(len, gaps.values())):
            with console.progress(title, total) as meter:
                for view, gap in gaps.items():
                    self._fill(view, gap, loader, meter)

    def _fill(self, view: int, rows: np.ndarray, loader: Loader, meter: Meter) -> None:
        """The processes share each round. One on each machine writes all of it, as they need not share a disk."""
        hardware, specs = self.hardware, [self.frozen.model.input_form]
        write = partial(self._write, view, self.open(view), self.split.cache_keys(view)[1])
        rounds = in_chunks(self.split.by_size(rows, view), self.frozen.block * hardware.world_size)
        round_bytes = self.view_bytes / len(self.split) * self.frozen.block * hardware.world_size
        at_once = int(np.clip(_SHARD_BYTES // max(round_bytes, 1), 1, _SHARD_ROUNDS))
        loaded = loader.load([Request(hardware.share_of(each)[0], view, specs) for each in rounds])
        computed: _Computed = []
        try:
            for each, (inputs,) in zip(rounds, loaded, strict=True):
                parts, counts = self.frozen(inputs, self.keys), hardware.share_of(each)[1]
                computed.append((each, {key: hardware.gather(part, counts) for key, part in parts.items()}))
                if len(computed) == at_once:
                    due, computed = computed, []
                    write(due)
                meter.advance(len(each))
        finally:  # an interrupted fill keeps what it has done
            write(computed)
        hardware.wait_for_all()

    def _write(self, view: int, cached: CachedView, sample_keys: np.ndarray, computed: _Computed) -> None:
        """Several rounds at once, since each call waits for the device and the disk."""
        if not computed:
            return
        outputs = {key: concatenated([parts[key] for _, parts in computed]) for key in self.keys}
        if faulty := [key for key, values in outputs.items() if not values_of(values).isfinite().all()]:
            advice = 'Check its weights, or set train.precision = "fp32".'
            raise RunError(f"the teacher's {faulty[0]} is not finite. {advice}")
        rows = np.concatenate([rows for rows, _ in computed])
        for key, output in cached.items() if self.hardware.is_local_main else ():
            samples, new = output.layout.encoded(outputs[key]), np.flatnonzero(output.places[rows] < 0)
            Shards.write(self._folder_of(key, view), sample_keys[rows[new]].tobytes(), [samples[n] for n in new])


def why_not_stored(caches: Sequence[OutputCache], views: Sequence[int], budget_gb: float) -> str:
    """Empty if these views fit the budget and the disk."""
    needed = sum(cache.view_bytes for cache in caches) * len(views)
    if needed > budget_gb * 1e9:
        return f"its outputs would take {needed / 1e9:.3g} GB, and teacher.cache_gb is {budget_gb:g}"
    if new := sum(cache.lacking_bytes(view) for cache in caches for view in views):
        root = caches[0].root
        root.mkdir(parents=True, exist_ok=True)
        if new + min(new, _SPARE_DISK_BYTES) > shutil.disk_usage(root).free:
            return f"its outputs would take {new / 1e9:.3g} GB more, which would fill the disk at {root}"
    return ""
