"""What the formats that start from `torch.export` share."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kdforge import Graph, UserError


def traced_with(graph: Graph, axes: dict[int, Any]) -> dict[str, Any]:
    """A batch that is free has two samples, since an exporter takes a size of one to be fixed."""
    batch = 2 if 0 in axes else 1
    tensors = tuple(tensor[:1].expand(batch, *tensor.shape[1:]).contiguous() for tensor in graph.example.values())
    shapes = tuple(axes for _ in tensors)
    first, *_ = inspect.signature(graph.module.forward).parameters.values()
    return {"args": tensors, "dynamic_shapes": (shapes,) if first.kind is first.VAR_POSITIONAL else shapes}


@contextmanager
def exporting() -> Iterator[None]:
    try:
        with hushed():
            yield
    except UserError:
        raise
    except Exception as error:  # the exporters' failures have no common base
        reason = next(iter(str(error.__cause__ or error).strip().splitlines()), "")
        raise UserError(f"torch can't export this student ({type(error).__name__}: {reason}).") from error


@contextmanager
def hushed() -> Iterator[None]:
    """These libraries warn about their own insides. Running the file is the check that counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
