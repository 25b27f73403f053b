import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge import Format, Graph, Student, UserError, require
from kdforge_plugins.formats.tracing import exporting, hushed, traced_with

MOST_BYTES = 2**31  # protobuf's limit


class Onnx(Format):
    """An ONNX file, which onnxruntime runs on servers, phones and in browsers. Needs `kdforge[export]`."""

    suffix, has_int8 = ".onnx", True

    def check(self, student: Student) -> None:
        for module in ("onnxscript", "onnxruntime"):
            require(module, "export", key="format")
        if sum(tensor.nbytes for tensor in student.state_dict().values()) > MOST_BYTES:
            raise UserError('the student is larger than the 2 GB that one ONNX file holds. Take "pt2".', "format")

    def write(self, graph: Graph, path: Path) -> None:
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

        axes = {axis: torch.export.Dim(name) for axis, name in graph.free_axes.items()}
        names: dict[str, Any] = {"input_names": list(graph.example), "output_names": list(graph.outputs)}
        with exporting():
            program: Any = torch.onnx.export(graph.module, **traced_with(graph, axes), **names, verbose=False)
        NameFixPass()(program.model)  # the exporter names a lookup's result "embedding" too
        self._ranges = _take_ranges(program.model)
        ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
        program.model.metadata_props.update({key: json.dumps(value) for key, value in graph.about.items()})
        path.write_bytes(program.model_proto.SerializeToString())

    def quantise(
        self, graph: Graph, source: Path, target: Path, batches: Iterable[Any], operators: Sequence[str]
    ) -> None:
        """Weights get 7 bits and a scale a channel: with 8, sums of two products overflow on CPUs without VNNI."""
        import onnx
        from onnxruntime import quantization

        feeds = ({name: tensor.numpy() for name, tensor in batch.items()} for batch in batches)
        learned = {
            name: [{"rmin": np.float32(low), "rmax": np.float32(high)}] for name, (low, high) in self._ranges.items()
        }
        with hushed():
            quantization.quantize_static(
                source,
                target,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                quant_format=quantization.QuantFormat.QDQ,
                op_types_to_quantize=list(operators),
                nodes_to_exclude=_in_float(onnx.load(source).graph.node, graph),
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
                calibration_providers=["CPUExecutionProvider"],
                # Raw samples come one at a time, and the mean of their own ranges would clip most of them.
                extra_options={"TensorQuantOverrides": learned, "CalibMovingAverage": not graph.is_raw},
            )

    def open(self, path: Path, threads: int | None) -> tuple[Any, dict[str, Any]]:
        onnxruntime = require("onnxruntime", "export", key="")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads or torch.get_num_threads(), 4
        try:
            session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's have no common base
            raise UserError(f"{path} is no ONNX model that onnxruntime can read: {error}") from error

        def run(inputs: dict[str, Tensor]) -> list[Tensor]:
            return list(map(torch.from_numpy, session.run(None, {name: part.numpy() for name, part in inputs.items()})))

        about = {}
        for key, text in session.get_modelmeta().custom_metadata_map.items():
            with suppress(ValueError):  # another tool's
                about[key] = json.loads(text)
        return run, about


def _in_float(nodes: Sequence[Any], graph: Graph) -> list[str]:
    """What isn't learned is meant to be exact: a fixed filter, the outputs' units, and the preparing of raw inputs."""
    fixed = dict(graph.module.named_buffers())
    filtered = {node.output[0] for node in nodes if node.op_type == "Conv" and node.input[1] in fixed}
    # A filter's readers too: onnxruntime itself quantises a convolution whose input and result both are.
    kept = [node for node in nodes if filtered & {*node.input, *node.output}]
    kept += takewhile(lambda node: node.op_type in ("Mul", "Add") and node.input[1] in fixed, reversed(nodes))
    kept += takewhile(lambda node: graph.is_raw and node.op_type != "Conv", nodes)
    return [node.name for node in kept]


def _take_ranges(model: Any) -> dict[str, tuple[float, float]]:
    """Remove the marks of `with_int8_range` from an `onnx_ir` model. Returns each marked value's range, by name."""
    ranges = {}
    for node in [node for node in model.graph if node.domain == "kdforge"]:
        marked, result = node.inputs[0], node.outputs[0]
        if result.is_graph_output():
            marked.name, result.name = result.name, "unmarked"
        result.replace_all_uses_with(marked, replace_graph_outputs=True)
        ranges[marked] = node.attributes["low"].value, node.attributes["high"].value
        model.graph.remove(node, safe=True)
    model.opset_imports.pop("kdforge", None)
    return {value.name: ends for value, ends in ranges.items()}
