"""Carries the ranges that a student learned under fake quantisation through the ONNX exporter."""

from typing import Any

import torch
from torch import Tensor

_DOMAIN = "kdforge"


def with_int8_range(tensor: Tensor, low: float, high: float) -> Tensor:
    """Inside an ONNX export, mark this tensor to be quantised over this range, which must include zero."""
    attributes: dict[str, Any] = {"low": low, "high": high}
    return torch.onnx.ops.symbolic(
        f"{_DOMAIN}::Range", [tensor], attributes, dtype=tensor.dtype, shape=tensor.shape, version=1
    )


def take_ranges(model: Any) -> dict[str, tuple[float, float]]:
    """Remove the marks from an `onnx_ir` model. Returns each marked value's range, by name."""
    ranges = {}
    for node in [node for node in model.graph if node.domain == _DOMAIN]:
        marked, result = node.inputs[0], node.outputs[0]
        if result.is_graph_output():
            marked.name, result.name = result.name, "unmarked"
        result.replace_all_uses_with(marked, replace_graph_outputs=True)
        ranges[marked] = node.attributes["low"].value, node.attributes["high"].value
        model.graph.remove(node, safe=True)
    model.opset_imports.pop(_DOMAIN, None)
    return {value.name: ends for value, ends in ranges.items()}
