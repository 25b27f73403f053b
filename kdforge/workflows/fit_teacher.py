"""What a teacher may use while it fits itself to the data."""

import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from kdforge.api.data import Split
from kdforge.api.models import Model, Student
from kdforge.artifacts.folder import RunFolder
from kdforge.artifacts.origin import Origin, is_whole
from kdforge.data.loader import Request
from kdforge.data.order import in_chunks
from kdforge.data.unseen import trained_on
from kdforge.engine.loop import train
from kdforge.engine.plan import Job
from kdforge.recipe.load import baseline_stage
from kdforge.runtime.errors import UserError, under
from kdforge.runtime.files import cache_folder, digest, replacing
from kdforge.teacher.identity import outputs_key
from kdforge.teacher.outputs import close
from kdforge.teacher.store import bytes_of


class Adaptation:
    """`trial` is true under `kdforge check`: use few samples then, since nothing is stored and nothing is trained."""

    def __init__(self, job: Job, trial: bool = False) -> None:
        self.data = job.data
        self.console = job.console
        self.device = job.hardware.device
        self.trial = trial
        self.skipped_training = False
        self._job = job

    def outputs(self, model: Model, split: Split, rows: np.ndarray, key: str) -> Tensor:
        """One output of one of the teacher's models for view 0 of some rows, on the CPU, by way of the store."""
        job = self._job
        frozen, loader = job.frozen_of(model), job.loader(split)
        requests = [Request(chunk, 0, [model.input_form]) for chunk in in_chunks(rows, frozen.block)]
        if self.trial:
            return torch.cat([frozen(inputs, [key])[key].cpu() for (inputs,) in loader.load(requests)]).float()
        frozen.finalise()
        # Whatever training will read of these views comes from the same pass.
        store = job.stored(frozen, split, sorted({key, *job.keys_worth_storing(frozen, split)}))
        title = "Teacher on the validation set" if split is job.data.val else "Teacher on the labelled samples"
        store.ensure([0], loader, self.console, title, rows)
        shelves = store.open(0)
        close(shelves)
        return shelves[key].read(rows).float()

    def remembered(self, compute: Callable[[], dict[str, Tensor]], *inputs: Any) -> dict[str, Tensor]:
        """Tensors computed by one process, and kept for later runs.

        `inputs` are all that they depend on: tensors, plain values, and functions, which stand for their file's text.
        """
        path = self._job.store_root.parent / "kdforge-fitted" / f"{digest(*map(_identity, inputs))}.safetensors"

        def recall_or_compute() -> dict[str, Tensor]:
            with suppress(OSError, SafetensorError):
                tensors = load_file(path)
                if bytes(tensors.pop("checksum", torch.zeros(0)).tolist()) == _checksum(tensors):
                    return tensors
            tensors = {name: tensor.cpu().contiguous() for name, tensor in compute().items()}
            if not self.trial:
                with suppress(OSError), replacing(path) as draft:  # it can be computed again
                    draft.write_bytes(
                        save(tensors | {"checksum": torch.tensor(list(_checksum(tensors)), dtype=torch.uint8)})
                    )
            return tensors

        return self._job.hardware.on_main(recall_or_compute)

    def train(self, model: Student, split: Split, **settings: Any) -> None:
        """Train one of the teacher's models on the labels, with these `[train]` keys. Later runs reuse the result."""
        if self.trial:
            self.skipped_training = True
            return
        job, hardware = self._job, self._job.hardware
        stage = baseline_stage(job.recipe, settings)
        labels = split.targets(np.arange(len(split)), 0)
        known = [bytes_of(part) for part in vars(labels).values() if part is not None]
        odds = None if split.sampling_weights is None else split.sampling_weights.tobytes()
        start = outputs_key(model, job.frozen_of(model).code)
        key = digest(start, split.fingerprint, *known, odds, stage.to_table(), hardware.precision)
        recipe = replace(job.recipe, seed=0, stages=[stage])
        cache = cache_folder() if os.access(cache_folder(), os.W_OK) else job.store_root.parent
        with RunFolder.claim(cache / "finetuned" / key, hardware, resume=True, wait=True) as folder:
            folder.describe({"model": model.name, "samples": len(split)})
            if hardware.on_main(lambda: is_whole(folder.student)):
                self.console.note(f"Reusing the teacher trained in {folder.path}")
            else:
                try:
                    folder.checkpoints.load()
                except UserError:  # damaged, and only a cache
                    folder.checkpoints.remove()
                model.requires_grad_(True)
                train(job.supervising(model, split, recipe), folder, title="Training the teacher")
                folder.save_student(model, Origin({}, trained=trained_on(job)))
                folder.checkpoints.remove()
            if hardware.is_main:
                model.load(folder.student)
        hardware.copy_from_main(list(model.state_dict().values()))
        model.eval().requires_grad_(False)


def fit_teacher(job: Job, trial: bool = False) -> Adaptation:
    """Fit the teacher to the data, and make its weights final."""
    adaptation = Adaptation(job, trial)
    if job.teacher:
        # Measured first, while its models still run in float32 as the student's does.
        costs = job.hardware.on_main(lambda: [job.cost(frozen.model) for frozen in job.frozen])
        job.teacher_cost = {name: sum(cost[name] for cost in costs) for name in costs[0]}
        with under("teacher"):
            job.teacher.fit(adaptation)
    for frozen in job.frozen:
        frozen.finalise()
    return adaptation


def _identity(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, digest(bytes_of(value))
    return Path(inspect.getfile(value)).read_bytes() if inspect.isfunction(value) else value


def _checksum(tensors: dict[str, Tensor]) -> bytes:
    return digest(save(tensors)).encode()
