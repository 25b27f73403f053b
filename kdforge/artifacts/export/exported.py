"""An exported file in a student's place."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from kdforge.api.models import Student
from kdforge.api.outputs import Outputs
from kdforge.api.task import Task
from kdforge.recipe.schema import Part
from kdforge.registry.registry import Registry
from kdforge.runtime.errors import UserError
from kdforge.runtime.extras import require
from kdforge.runtime.records import refuse_newer

Run = Callable[[Mapping[str, Tensor]], Sequence[Tensor]]


class Exported(Student):
    """`about` is the file's metadata, which is all that it is known by."""

    def __init__(self, name: str, run: Run, about: dict[str, Any], task: Task) -> None:
        super().__init__()
        self.name, self.run, self.about, self._task = name, run, about, task
        self.input_form = task.input_form(about["preprocessing"])

    def forward(self, inputs: Any, wanted: Collection[str] = ()) -> Outputs:
        fed = self._task.exported_inputs(self.input_form, inputs)
        results = send_to_device(self.run(send_to_device(fed, "cpu")), next(iter(fed.values())).device)
        return Outputs(**dict(zip(self.about["outputs"], results, strict=True)))

    def parameter_count(self) -> int:
        return self.about["parameters"]

    def why_missing(self, key: str) -> str:
        return "Export it with --embedding." if key == "embedding" else ""


def open_onnx(path: Path, task: Task | None = None, threads: int | None = None) -> tuple[Exported, Task, list[str]]:
    onnxruntime = require("onnxruntime", "export", key="")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or torch.get_num_threads(), 4
    try:
        session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's have no common base
        raise UserError(f"{path} is no ONNX model that onnxruntime can read: {error}") from error
    metadata = session.get_modelmeta().custom_metadata_map
    if "kdforge_format" not in metadata:
        raise UserError(f"{path} was not exported by kdforge, so its classes and preprocessing are unknown.")
    refuse_newer(int(metadata["kdforge_format"]), path)
    about = {key: json.loads(metadata[key]) for key in ("task", "classes", "preprocessing", "outputs", "parameters")}
    about |= {"facts": json.loads(metadata.get("facts", "{}")), "trained": json.loads(metadata.get("trained", '""'))}
    if task is None:
        factory = Registry().find("task", about["task"]).load()
        task = Part("", about["task"], factory, {}).build(about["facts"])

    def run(inputs: Mapping[str, Tensor]) -> list[Tensor]:
        return list(map(torch.from_numpy, session.run(None, {name: part.numpy() for name, part in inputs.items()})))

    return Exported(path.name, run, about, task), task, about["classes"]


def open_own_pt2(path: Path, about: dict[str, Any], task: Task) -> Exported:
    """Only for a file that was just written: loading one can unpickle."""
    with path.open("rb") as file:
        module = torch.export.load(file).module()
    return Exported(path.name, lambda inputs: module(*inputs.values()), about, task)
