"""Fits the teacher to the data, by way of the store and the one loop."""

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
from torch.utils._pytree import tree_leaves

from kdforge.api.data import Split
from kdforge.api.hashes import SampleHashes
from kdforge.api.models import Model, Origin, Student
from kdforge.api.outputs import present
from kdforge.api.teacher import Adaptation
from kdforge.artifacts.folder import RunFolder
from kdforge.artifacts.origin import is_whole
from kdforge.data.loader import Request
from kdforge.data.order import in_chunks
from kdforge.data.unseen import trained_on
from kdforge.engine.dry_run import dry_run
from kdforge.engine.loop import train
from kdforge.engine.parts import Parts
from kdforge.engine.plan import Plan
from kdforge.recipe.load import baseline_stage
from kdforge.recipe.schema import Stage
from kdforge.runtime.errors import UserError, under
from kdforge.runtime.files import cache_folder, digest, replacing
from kdforge.runtime.tensors import bytes_of, concatenated
from kdforge.teacher.identity import outputs_key
from kdforge.teacher.outputs import FrozenTeacher
from kdforge.teacher.store import why_not_stored


class TeacherFitting(Adaptation):
    """`inherited` are the samples that the models had trained on before."""

    def __init__(self, parts: Parts, plan: Plan, inherited: SampleHashes | None = None, trial: bool = False) -> None:
        self.data, self.console, self.device, self.trial = parts.data, parts.console, parts.hardware.device, trial
        self._parts, self._plan, self._teacher, self._inherited = parts, plan, parts.teacher, inherited
        self.skipped_training = False

    def outputs(self, model: Model, split: Split, rows: np.ndarray, key: str) -> Tensor:
        number, loader = self._teacher.number_of(model), self._parts.loaders.of(split)
        frozen = self._teacher.models[number]
        if self.trial:
            requests = [Request(chunk, 0, [model.input_form]) for chunk in in_chunks(rows, frozen.block)]
            return concatenated([frozen(inputs, [key])[key].cpu() for (inputs,) in loader.load(requests)]).float()
        frozen.finalise()
        cache = self._teacher.cache_of(number, split, sorted({key, *self._also_worth_storing(number, split)}))
        scored = "withheld samples" if self._plan.recipe.tuning else "validation set"
        trained = "training samples" if len(rows) > split.labelled.sum() else "labelled samples"
        title = f"Teacher on the {scored if split is self.data.val else trained}"
        cache.ensure([0], loader, self.console, title, rows)
        return cache.open(0)[key].read(rows).float()

    def _also_worth_storing(self, number: int, split: Split) -> list[str]:
        """What training or evaluation will read of view 0 comes from the same pass, if that fits the store."""
        plan, teacher = self._plan, self._teacher
        if split is not plan.split and split is not self.data.val:
            return []
        keys = present((plan.stage_outputs[0] if split is plan.split else plan.evaluation_outputs).teacher[number])
        too_large = bool(why_not_stored([teacher.cache_of(number, split, keys)], [0], teacher.budget_gb))
        return [] if teacher.hardware.all_reduce_max(np.array([too_large]))[0] else keys

    def remembered(self, compute: Callable[[], dict[str, Tensor]], *inputs: Any) -> dict[str, Tensor]:
        path = self._teacher.cache / "kdforge-fitted" / f"{digest(*map(_identity, inputs))}.safetensors"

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

        return self._parts.hardware.on_main(recall_or_compute)

    def train(self, model: Student, split: Split, **settings: Any) -> None:
        if self.trial:
            self.skipped_training = True
            return
        hardware, stage = self._parts.hardware, baseline_stage(self._plan.recipe, settings)
        labels = tree_leaves(vars(split.targets(np.arange(len(split)), 0)))
        known = [bytes_of(part) for part in labels if part is not None]
        odds = None if split.sampling_weights is None else split.sampling_weights.tobytes()
        start = outputs_key(model, self._teacher.models[self._teacher.number_of(model)].code)
        key = digest(start, split.fingerprint, *known, odds, stage.to_table(), hardware.precision)
        cache = cache_folder() if os.access(cache_folder(), os.W_OK) else self._teacher.cache
        with RunFolder.claim(cache / "finetuned" / key, hardware, resume=True, wait=True) as folder:
            folder.write("run.json", {"model": model.name, "samples": len(split)})
            if hardware.on_main(lambda: is_whole(folder.student)):
                self.console.note(f"Reusing the teacher trained in {folder.path}")
            else:
                self._train_in(folder, model, split, stage)
            if hardware.is_main:
                model.load(folder.student)
        hardware.copy_from_main(list(model.state_dict().values()))
        model.eval().requires_grad_(False)

    def _train_in(self, folder: RunFolder, model: Student, split: Split, stage: Stage) -> None:
        try:
            folder.checkpoints.load()
        except UserError:  # damaged, and only a cache
            folder.checkpoints.remove()
        recipe = replace(self._plan.recipe.training_only(stage), seed=0, views=None, teacher=None)
        no_teacher = FrozenTeacher(self._parts.hardware, self._teacher.cache)
        parts = replace(self._parts, student=model.requires_grad_(True), teacher=no_teacher)
        train(parts, dry_run(recipe, parts, split), folder.checkpoints, "Training the teacher")
        trained = trained_on(self.data.train, self._parts.student.input_form, self._inherited)
        folder.save_student(model, Origin({}, trained=trained))
        folder.checkpoints.remove()


def fit_teacher(parts: Parts, plan: Plan, inherited: SampleHashes | None = None, trial: bool = False) -> TeacherFitting:
    """Fit the teacher to the data, and make its weights final."""
    teacher, fitting = parts.teacher, TeacherFitting(parts, plan, inherited, trial)
    if teacher.plugin:
        # Measured first, while its models still run in float32 as the student's does.
        costs = parts.hardware.on_main(lambda: [parts.cost(frozen.model) for frozen in teacher.models])
        teacher.cost.update({name: sum(cost[name] for cost in costs) for name in costs[0]})
        teacher.cost["parameters"] = teacher.plugin.parameter_count()
        with under("teacher"):
            teacher.plugin.fit(fitting)
    for frozen in teacher.models:
        frozen.finalise()
    return fitting


def _identity(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.shape, digest(bytes_of(value))
    return Path(inspect.getfile(value)).read_bytes() if inspect.isfunction(value) else value


def _checksum(tensors: dict[str, Tensor]) -> bytes:
    return digest(save(tensors)).encode()
