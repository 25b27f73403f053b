"""Carries the ranges that a student learned under fake quantisation through the ONNX exporter."""

from typing import Any

import torch
from torch import Tensor


def with_int8_range(tensor: Tensor, low: float, high: float) -> Tensor:
    """Inside an ONNX export, mark this tensor to be quantised over this range, which must include zero."""
    attributes: dict[str, Any] = {"low": low, "high": high}
    return torch.onnx.ops.symbolic(
        "kdforge::Range", [tensor], attributes, dtype=tensor.dtype, shape=tensor.shape, version=1
    )
