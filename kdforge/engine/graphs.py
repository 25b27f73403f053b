"""Replays a step's forward and backward passes as CUDA graphs.

A small student's step is hundreds of short kernels, and launching them one by one takes longer than they do.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kdforge.api.outputs import LazyOutputs, Targets, only
from kdforge.engine.batch import Batch

Seed = Callable[..., None]
"""Seeds the random numbers for one purpose within this step."""

Passes = Callable[[Batch, Seed], Tensor]

_REHEARSAL = 3  # the turn of the same passes that is watched; the next is captured


class Graphs:
    """Passes that wait for the host, that keep changing, or that would not fit in memory twice just run as they are."""

    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        self._parameters, self._stream = parameters, torch.cuda.Stream(device)
        self._settings: Any = None
        self._turn, self._is_possible = 0, True
        self._teacher_keys: list[str] = []
        self._recording: _Recording | None = None

    def run(self, passes: Passes, settings: Any, batch: Batch, seed: Seed) -> Tensor:
        """`settings` must change whenever `passes` would do something else with tensors of the same shapes."""
        shapes = tree_map_only(Tensor, lambda tensor: tensor.shape, (batch.inputs, vars(batch.targets)))
        if (settings, shapes) != self._settings:
            self._settings, self._turn, self._recording = (settings, shapes), 0, None
        self._turn += 1
        if self._turn < _REHEARSAL or not self._is_possible:
            return passes(batch, seed)
        if self._turn == _REHEARSAL:
            return self._rehearse(passes, batch, seed)
        given = batch.inputs, vars(batch.targets), {key: batch.teacher.get(key) for key in self._teacher_keys}
        if self._recording is None:
            with self._on_own_stream():
                self._recording = _Recording(passes, batch.counts, given, self._parameters)
        return self._recording.replay(given, seed)

    def _rehearse(self, passes: Passes, batch: Batch, seed: Seed) -> Tensor:
        """A real step, which shows what it reads of the teacher, and whether it can be captured."""
        self._teacher_keys = []

        def read(key: str) -> Tensor | None:
            self._teacher_keys.append(key)
            return batch.teacher.get(key)

        before = torch.cuda.get_sync_debug_mode()
        with self._on_own_stream(), warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode(before or "warn")
            try:
                report = passes(replace(batch, teacher=LazyOutputs(read)), seed)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        is_jagged = any(getattr(batch.teacher.get(key), "is_nested", False) for key in self._teacher_keys)
        self._is_possible = not (waits or is_jagged) and torch.cuda.mem_get_info()[0] > torch.cuda.memory_reserved()
        return report

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """The default stream can't be captured."""
        torch.cuda.empty_cache()  # another stream, or a graph, could not use what has been freed
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)


class _Recording:
    """A graph from each seeding to the next, so that a replay draws the numbers that the passes would."""

    def __init__(self, passes: Passes, counts: Sequence[int], given: Any, parameters: Sequence[nn.Parameter]) -> None:
        self._graphs: list[tuple[tuple[Any, ...], torch.cuda.CUDAGraph]] = []
        self._pool = torch.cuda.graph_pool_handle()
        self._given = inputs, targets, teacher = tree_map_only(Tensor, torch.clone, given)
        outputs = only(dict.fromkeys(teacher, True), teacher.get, "teacher")
        try:
            self._report = passes(Batch(inputs, counts, outputs, Targets(**targets)), self._begin)
        finally:
            self._end()
        self._gradients = [(parameter, parameter.grad) for parameter in parameters]

    def _begin(self, *purpose: Any) -> None:
        self._end()
        self._graphs.append((purpose, graph := torch.cuda.CUDAGraph()))
        graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the loader's thread goes on pinning

    def _end(self) -> None:
        if self._graphs:
            self._graphs[-1][1].capture_end()

    def replay(self, given: Any, seed: Seed) -> Tensor:
        for kept, new in zip(tree_leaves(self._given), tree_leaves(given), strict=True):
            if isinstance(kept, Tensor):
                kept.copy_(new)
        for purpose, graph in self._graphs:
            seed(*purpose)
            graph.replay()
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        return self._report.clone()
