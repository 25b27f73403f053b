"""A saved student, ready to predict."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge.api.outputs import Outputs
from kdforge.data.loader import Loader
from kdforge.data.order import in_chunks
from kdforge.runtime import devices
from kdforge.runtime.console import Console
from kdforge.runtime.errors import Problems, UserError
from kdforge.runtime.files import PathLike
from kdforge.workflows.finished import open_student

_BATCH = {"cpu": 32, "cuda": 128, "mps": 32}


class Predictor:
    """A saved student. It runs in float32, on a GPU if there is one."""

    def __init__(self, folder: PathLike, console: Console, trust_code: bool) -> None:
        self._console = console
        self._device = devices.usable(torch.device(devices.device_type()))
        with torch.random.fork_rng(devices=[]):
            self.student, self.task, self.classes = open_student(Path(folder), console, trust_code)
        self.student.to(self._device)

    def predict(self, items: Any) -> list[dict[str, Any]]:
        """A row for each sample. `items` is a file, a folder, a sample in memory, or a list of those."""
        return list(self.each(items))

    def each(self, items: Any) -> Iterator[dict[str, Any]]:
        """The same rows, made as they are asked for."""
        for names, outputs in self._outputs(items, self.task.predicts_from):
            yield from self.task.predictions(names, outputs, self.classes)

    def embed(self, items: Any) -> Tensor:
        """(samples, width), in the order that `predict` gives."""
        embeddings = [outputs.embedding for _, outputs in self._outputs(items, ["embedding"])]
        if embeddings[0] is None:
            raise UserError(f"this student gives no embedding. {self.student.why_missing('embedding')}".strip())
        return torch.cat(embeddings).cpu()

    def _outputs(self, items: Any, wanted: Sequence[str]) -> Iterator[tuple[list[str], Outputs]]:
        is_many = isinstance(items, Iterable) and not isinstance(items, str | os.PathLike)
        names, split = self.task.to_predict(list(items) if is_many else [items])
        loader, specs, problems = Loader(split, self._device, workers=0), [self.student.input_form], Problems()
        for sentence in split.findings(specs[0]):
            self._console.note(sentence)
        with self._console.progress("Predicting", len(split)) as meter:
            for rows in in_chunks(np.arange(len(split)), self.task.predicts_at_once or _BATCH[self._device.type]):
                try:
                    (inputs,) = loader.load_one(rows, specs)
                except UserError:  # name every bad sample from here on, not only the first
                    for row in in_chunks(np.arange(rows[0], len(split)), 1):
                        with problems.under():
                            loader.load_one(row, specs)
                    problems.raise_any()
                    raise
                with torch.no_grad(), devices.without_tf32():
                    outputs = self.student(inputs, wanted)
                yield [names[row] for row in rows], outputs
                meter.advance(len(rows))


def load(folder: PathLike, *, trust_code: bool = False) -> Predictor:
    """The student of a finished run, or an exported `.onnx` file, ready to `predict`."""
    return Predictor(folder, Console(quiet=True), trust_code)
