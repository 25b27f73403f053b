"""Pillow and torch let go of the interpreter while they decode and resize, so threads can use the idle cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch
from threadpoolctl import threadpool_limits


def mapped[Result](function: Callable[..., Result], *columns: Iterable[Any], threads: int = 0) -> list[Result]:
    """By default on as many threads as torch has."""
    threads = threads or torch.get_num_threads()
    return list((map if threads == 1 else _pool(threads, os.getpid()).map)(function, *columns))


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(threads, initializer=_work_alone)


def _work_alone() -> None:
    """Or each of these threads would start a team of torch's own."""
    torch.get_num_threads()  # which sets the thread's count on first use
    threadpool_limits(1, "openmp")
