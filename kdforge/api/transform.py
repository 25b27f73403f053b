"""What a transform may use besides the student."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from kdforge.api.models import Student
from kdforge.runtime.console import Console


def _not_on_replay(*_: object) -> Any:
    raise RuntimeError("a transform that is being replayed has no data: repeat what `chosen` holds")


@dataclass(frozen=True)
class TransformContext:
    """A transform that looks at data or measures returns what it chose, as plain JSON values.

    chosen: what it returned, when it is replayed on resume, on load or in another process. It then has only to give
        the student the same structure: the weights follow.
    trial: it is being tried on a copy before the run. Refuse what can't be done, and be quick.
    batches: gives that many batches of the student's training inputs, the same each time.
    cost: a model's `parameters`, and one sample's `multiply_adds` and `latency_ms` in PyTorch.
    runtime_ms: one sample's latency in onnxruntime on this machine, in int8 if the flag is true.
    """

    console: Console
    chosen: Any = None
    trial: bool = False
    batches: Callable[[int], Iterable[Any]] = _not_on_replay
    cost: Callable[[Student], dict[str, float]] = _not_on_replay
    runtime_ms: Callable[[Student, bool], float] = _not_on_replay
