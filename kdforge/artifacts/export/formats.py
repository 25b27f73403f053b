"""Writes a module as an ONNX or a `torch.export` file, and quantises the first."""

import json
import logging
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kdforge.artifacts.export.ranges import take_ranges
from kdforge.runtime.errors import UserError

Inputs = Mapping[str, Tensor]
Axes = Mapping[int, str]
Ranges = dict[str, tuple[float, float]]


def write_onnx(
    module: nn.Module, example: Inputs, free: Axes, outputs: Sequence[str], about: dict[str, Any], path: Path
) -> Ranges:
    """Returns the int8 ranges that the module marked."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    axes = {axis: torch.export.Dim(name) for axis, name in free.items()}
    with _exporting():
        program: Any = torch.onnx.export(
            module, **_traced_with(example, axes), input_names=list(example), output_names=list(outputs), verbose=False
        )
    ranges = take_ranges(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    program.model.metadata_props.update({key: json.dumps(value) for key, value in about.items()})
    path.write_bytes(program.model_proto.SerializeToString())
    return ranges


def write_pt2(module: nn.Module, example: Inputs, free: Axes, about: dict[str, Any], path: Path) -> None:
    with _exporting():
        program = torch.export.export(module, **_traced_with(example, dict.fromkeys(free, torch.export.Dim.DYNAMIC)))
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={"kdforge.json": json.dumps(about)})


def quantise(
    source: Path,
    target: Path,
    batches: Iterable[Inputs],
    ranges: Ranges,
    operators: Sequence[str],
    fixed: Container[str],
) -> None:
    """Weights get 7 bits and a scale a channel: with 8, sums of two products overflow on CPUs without VNNI.

    Convolutions with `fixed` weights stay in float: a filter that isn't learned is meant to be exact.
    """
    import onnx
    from onnxruntime import quantization

    nodes = onnx.load(source).graph.node
    filtered = {node.output[0] for node in nodes if node.op_type == "Conv" and node.input[1] in fixed}
    # Their readers too: onnxruntime itself quantises a convolution whose input and result both are.
    in_float = [node.name for node in nodes if filtered & {*node.input, *node.output}]
    feeds = ({name: tensor.numpy() for name, tensor in batch.items()} for batch in batches)
    learned = {name: [{"rmin": np.float32(low), "rmax": np.float32(high)}] for name, (low, high) in ranges.items()}
    with _hushed():
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat.QDQ,
            op_types_to_quantize=list(operators),
            nodes_to_exclude=in_float,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            calibration_providers=["CPUExecutionProvider"],
            extra_options={"TensorQuantOverrides": learned, "CalibMovingAverage": True},
        )


def _traced_with(example: Inputs, axes: dict[int, Any]) -> dict[str, Any]:
    """Two samples, since an exporter takes a size of one to be fixed."""
    tensors = tuple(tensor[:1].expand(2, *tensor.shape[1:]).contiguous() for tensor in example.values())
    return {"args": tensors, "dynamic_shapes": [axes for _ in tensors]}


@contextmanager
def _exporting() -> Iterator[None]:
    try:
        with _hushed():
            yield
    except UserError:
        raise
    except Exception as error:  # the exporters' failures have no common base
        reason = next(iter(str(error.__cause__ or error).strip().splitlines()), "")
        raise UserError(f"torch can't export this student ({type(error).__name__}: {reason}).") from error


@contextmanager
def _hushed() -> Iterator[None]:
    """These libraries warn about their own insides. Running the file is the check that counts."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
