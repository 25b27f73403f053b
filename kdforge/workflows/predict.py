"""A saved student, ready to predict."""

import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge.api.outputs import Outputs
from kdforge.api.task import Task
from kdforge.data.loader import Loader
from kdforge.data.order import in_chunks
from kdforge.recipe.options import options_of
from kdforge.runtime import devices
from kdforge.runtime.console import Console
from kdforge.runtime.errors import Problems, UserError
from kdforge.runtime.files import PathLike
from kdforge.workflows.finished import open_student

_BATCH = {"cpu": 32, "cuda": 128, "mps": 32}
_BATCHES_AHEAD = 8


class Predictor:
    """A saved student. It runs in float32, on a GPU if there is one."""

    def __init__(self, folder: PathLike, console: Console, trust_code: bool) -> None:
        self._console = console
        self._device = devices.usable(torch.device(devices.device_type()))
        with torch.random.fork_rng(devices=[]):
            self.student, self.task, self.classes = open_student(Path(folder), console, trust_code)
        self.student.to(self._device)

    def predict(self, items: Any, *, top_k: int = 0, probabilities: bool = False) -> list[dict[str, Any]]:
        """A row for each sample. `items` is a file, a folder, a sample or an array in memory, or an iterable of those.

        `top_k` adds so many of the likeliest classes as "top", and `probabilities` adds every class's.
        """
        return list(self.each(items, top_k=top_k, probabilities=probabilities))

    def each(self, items: Any, *, top_k: int = 0, probabilities: bool = False) -> Iterator[dict[str, Any]]:
        """The same rows, made as they are asked for, so that memory doesn't grow with their number."""
        options = {name: value for name, value in (("top_k", top_k), ("probabilities", probabilities)) if value}
        if top_k < 0:
            raise UserError(f"should be 1 or more, not {top_k}.", "top_k")
        for name in options.keys() - options_of(type(self.task).predictions).keys():
            raise UserError("this student gives no probabilities.", name)
        batches = self._outputs(items, self.task.predicts_from)
        return (row for names, each in batches for row in self.task.predictions(names, each, self.classes, **options))

    def embed(self, items: Any) -> Tensor:
        """(samples, width), in the order that `predict` gives."""
        return torch.cat([embeddings for _, embeddings in self.embeddings(items)])

    def embeddings(self, items: Any) -> Iterator[tuple[list[str], Tensor]]:
        """The same a batch at a time, with the samples' names."""
        names = None
        for names, outputs in self._outputs(items, ["embedding"]):
            if outputs.embedding is None:
                raise UserError(f"this student gives no embedding. {self.student.why_missing('embedding')}".strip())
            yield names, outputs.embedding.cpu()
        if names is None:
            raise UserError("there are no samples to embed.")

    def _outputs(self, items: Any, wanted: Sequence[str]) -> Iterator[tuple[list[str], Outputs]]:
        """After a bad sample the others are only read, so that all the bad ones are named."""
        specs, problems, has_failed = [self.student.input_form], Problems(), False
        for names, loader, rows in self._batches(items):
            try:
                (inputs,) = loader.load_one(rows, specs)
            except UserError:
                has_failed = True
                for part in (rows, *in_chunks(rows, 1)):
                    with problems.under():
                        loader.load_one(part, specs)
            if not has_failed:
                with torch.no_grad(), devices.without_tf32():
                    outputs = self.student(inputs, wanted)
                yield [names[row] for row in rows], outputs
        problems.raise_any()

    def _batches(self, items: Any) -> Iterator[tuple[list[str], Loader, np.ndarray]]:
        size = self.task.predicts_at_once or _BATCH[self._device.type]
        streams = type(self.task).samples_in is not Task.samples_in
        ahead = _BATCHES_AHEAD * size if streams else sys.maxsize
        samples = iter(self.task.samples_in(items))
        for number, some in enumerate(iter(lambda: list(islice(samples, ahead)), [])):
            names, split = self.task.to_predict(some)
            for sentence in () if number else split.findings(self.student.input_form):
                self._console.note(sentence)
            loader = Loader(split, self._device, workers=0)
            yield from ((names, loader, rows) for rows in in_chunks(np.arange(len(split)), size))


def load(folder: PathLike, *, trust_code: bool = False) -> Predictor:
    """The student of a finished run, or an exported file, ready to `predict`."""
    return Predictor(folder, Console(quiet=True), trust_code)
