"""An exported file in a student's place."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device

from kdforge.api.formats import Format, Inputs
from kdforge.api.models import Student
from kdforge.api.outputs import Outputs
from kdforge.api.task import Task
from kdforge.recipe.schema import Export, Part
from kdforge.registry.registry import Registry
from kdforge.runtime.errors import UserError, under
from kdforge.runtime.records import refuse_newer
from kdforge.runtime.tensors import count_of, rows_of


class Exported(Student):
    """`about` is the file's metadata, which is all that it is known by."""

    def __init__(self, path: Path, format: Format, task: Task | None = None, threads: int | None = None) -> None:
        super().__init__()
        self.name, self._singly = path.name, not format.takes_batches
        self.run, about = format.open(path, threads)
        if "kdforge_format" not in about:
            raise UserError(f"{path} was not exported by kdforge, so its classes and preprocessing are unknown.")
        refuse_newer(int(about["kdforge_format"]), path)
        self.about: dict[str, Any] = {"facts": {}, "trained": ""} | about
        self.task = task or _task_in(self.about)
        self.input_form = self.task.input_form(about["preprocessing"])
        if about.get("raw"):
            self.input_form = self.task.raw_form(self.input_form)

    def forward(self, inputs: Any, wanted: Collection[str] = ()) -> Outputs:
        fed = fed_to_a_file(self.task, self.input_form, inputs, self._singly)
        results = zip(*(self.run(send_to_device(each, "cpu")) for each in fed), strict=True)
        device = next(iter(fed[0].values())).device
        parts = (torch.cat(each).to(device) for each in results)
        return Outputs.of(dict(zip(self.about["outputs"], parts, strict=True)))

    def parameter_count(self) -> int:
        return self.about["parameters"]

    def why_missing(self, key: str) -> str:
        return "Export it with --embedding." if key == "embedding" else ""


def fed_to_a_file(task: Task, spec: Any, inputs: Any, singly: bool = False) -> list[Inputs]:
    """A batch as one or more of a file's. Raw samples differ in shape, and so come as a list of batches of one."""
    if singly and not isinstance(inputs, list):
        inputs = [rows_of(inputs, slice(row, row + 1)) for row in range(count_of(inputs))]
    return [task.exported_inputs(spec, each) for each in (inputs if isinstance(inputs, list) else [inputs])]


def format_named(name: str, plugins: Iterable[Path] = ()) -> Format:
    """Plugin files run only if no installed plugin has it."""
    registry = Registry()
    with under("format"):
        return (registry if name in registry.names("format") else Registry(plugins)).find("format", name).load()()


def open_exported(path: Path) -> Exported:
    """A user's file, in the format that its ending tells."""
    formats = map(format_named, Registry().names("format"))
    format = next((each for each in formats if each.suffix == path.suffix.lower()), None) or format_named(Export.format)
    if format.runs_code:
        raise UserError(f"{path}: loading a {path.suffix} file can run code. Give the run's folder, or an .onnx file.")
    return Exported(path, format)


def _task_in(about: dict[str, Any]) -> Task:
    return Part("", about["task"], Registry().find("task", about["task"]).load(), {}).build(about["facts"])
