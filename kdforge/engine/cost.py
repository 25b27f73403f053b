"""A model's size, arithmetic and time for one sample."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from kdforge.api.models import Model

_LEAST_TIMINGS = 3


def cost_of(model: Model, sample: Any, wanted: Collection[str]) -> dict[str, float]:
    """`sample` is a batch of one. The model runs in float32, on the device where it is."""

    def forward() -> None:
        model(sample, wanted)
        torch.get_device_module(tree_leaves(sample)[0].device).synchronize()

    model.eval()
    with torch.no_grad(), _without_gradients(model):
        return {
            "parameters": model.parameter_count(),
            "multiply_adds": model.multiply_adds or multiply_adds(forward),
            "latency_ms": latency_ms(forward),
        }


@contextmanager
def _without_gradients(model: Model) -> Iterator[None]:
    """torch's counter fails on a view of a parameter that wants a gradient, as some transformers take."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)


def multiply_adds(forward: Callable[[], object]) -> int:
    """Of the convolutions and matrix products in one call."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # it misses fused attention
        forward()
    return counter.get_total_flops() // 2


def latency_ms(forward: Callable[[], object], seconds: float = 0.2, most_timings: int = 30) -> float:
    """The median time of a call, after one to warm up."""
    forward()
    times: list[float] = []
    while len(times) < _LEAST_TIMINGS or (len(times) < most_timings and sum(times) < seconds):
        started = time.perf_counter()
        forward()
        times.append(time.perf_counter() - started)
    return round(1000 * statistics.median(times), 3)


def least_seconds(device: torch.device, work: Callable[[], Any], tries: int) -> tuple[float, Any]:
    """The best try: the first pick kernels and make the optimiser's state, and on a GPU more go on capturing graphs."""
    least = math.inf
    for _ in range(tries if device.type == "cpu" else 3 * tries):
        started = time.perf_counter()
        outcome = work()
        torch.get_device_module(device).synchronize()
        least = min(least, time.perf_counter() - started)
    return least, outcome
