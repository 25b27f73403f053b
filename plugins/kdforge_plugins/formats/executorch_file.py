import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kdforge import Format, Graph, Student, UserError, require
from kdforge_plugins.formats.tracing import exporting, hushed, traced_with

_ABOUT = "kdforge_json"


class ExecuTorch(Format):
    """An ExecuTorch program for Android and iOS, on the XNNPACK backend. It takes one sample at a time.

    Needs `kdforge[executorch]`.
    """

    suffix, takes_batches = ".pte", False

    def check(self, student: Student) -> None:
        _library("exir")

    def write(self, graph: Graph, path: Path) -> None:
        free = {axis: name for axis, name in graph.free_axes.items() if axis}
        if unbounded := [name for axis, name in free.items() if axis not in graph.largest]:
            raise UserError(f"plans its memory ahead, and this task sets no largest {unbounded[0]}.", "format")
        axes = {axis: torch.export.Dim(name, max=graph.largest[axis]) for axis, name in free.items()}
        about = torch.frombuffer(bytearray(json.dumps(graph.about).encode()), dtype=torch.uint8)
        partitioner = _library("backends.xnnpack.partition.xnnpack_partitioner").XnnpackPartitioner()
        with exporting():
            program = torch.export.export(graph.module, **traced_with(graph, axes))
            lowered = _library("exir").to_edge_transform_and_lower(
                program, partitioner=[partitioner], constant_methods={_ABOUT: about}
            )
            path.write_bytes(lowered.to_executorch().buffer)

    def open(self, path: Path, threads: int | None) -> tuple[Any, dict[str, Any]]:
        runtime = _library("runtime")
        try:
            program = runtime.Runtime.get().load_program(path.read_bytes())
            forward = program.load_method("forward")
            about = program.load_method(_ABOUT).execute([])[0] if _ABOUT in program.method_names else None
        except RuntimeError as error:
            raise UserError(f"{path} is no program that ExecuTorch can read: {error}") from error

        def run(inputs: dict[str, Tensor], _: object = program) -> list[Tensor]:  # which must outlive its method
            try:
                return [part.clone() for part in forward.execute([part.contiguous() for part in inputs.values()])]
            except RuntimeError as error:
                shapes = ", ".join(str(tuple(part.shape)) for part in inputs.values())
                raise UserError(f"{path.name} can't take inputs of {shapes}: {error}") from error

        return run, {} if about is None else json.loads(about.numpy().tobytes())


def _library(module: str) -> Any:
    with hushed():
        return require(f"executorch.{module}", "executorch", key="format")
