import json
from pathlib import Path
from typing import Any

import torch

from kdforge import Format, Graph
from kdforge_plugins.formats.tracing import exporting, traced_with

_ABOUT = "kdforge.json"


class Pt2(Format):
    """A `torch.export` program, which PyTorch loads without the model's code."""

    suffix, runs_code = ".pt2", True  # loading one can unpickle

    def write(self, graph: Graph, path: Path) -> None:
        axes = dict.fromkeys(graph.free_axes, torch.export.Dim.DYNAMIC)
        with exporting():
            program = torch.export.export(graph.module, **traced_with(graph, axes))
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        with path.open("wb") as file:
            torch.export.save(program, file, extra_files={_ABOUT: json.dumps(graph.about)})

    def open(self, path: Path, threads: int | None) -> tuple[Any, dict[str, Any]]:
        extra = {_ABOUT: ""}
        with path.open("rb") as file:
            module = torch.export.load(file, extra_files=extra).module()
        return lambda inputs: module(*inputs.values()), json.loads(extra[_ABOUT])
