"""What models give the core."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from torch import nn

from kdforge.api.data import Facts, Split
from kdforge.api.hashes import SampleHashes
from kdforge.api.outputs import Outputs
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.user_code.sources import Code


@dataclass(frozen=True)
class ModelContext:
    """What a teacher or a student is built for.

    saved: a saved student's folder. Build its structure only and download nothing; `Student.load` follows.
    student_form: for a teacher, the student's `input_form`, so that both can be shown the same thing.
    facts: the data set's.
    train, device: the training samples, and where to run a model on them. A saved student gets no samples.
    choose: `choose(name, decide)` gives the plain JSON values that `decide()` returns, and records them in the run.
        A resumed run gets them back, or None if it began without this choice.
    """

    classes: list[str]
    console: Console
    saved: Path | None = None
    student_form: Any = None
    facts: Facts = field(default_factory=dict)
    train: Split | None = None
    device: torch.device = torch.device("cpu")
    choose: Callable[[str, Callable[[], Any]], Any] = lambda name, decide: decide()


@dataclass
class Origin:
    """How a saved student is built, its source, and the samples that it trained on, if they are known."""

    table: dict[str, Any]
    code: list[Code] = field(default_factory=list)
    trained: SampleHashes | None = None


class Model(nn.Module):
    """A network that yields `Outputs`."""

    name = "model"

    input_form: Any = None
    """Tells the data set how to prepare this model's input. Picklable, with a `repr` that shows every setting."""

    unrounded: Collection[str] = ()
    """Outputs that a teacher's store keeps in float32, whatever the run's precision."""

    multiply_adds: int | None = None
    """For one sample, set by a model that doesn't compute in torch, where they can't be counted."""

    version = 0
    """For kdforge's own models, whose source isn't hashed: raised whenever the same weights give other outputs."""

    def forward(self, inputs: Any, wanted: Collection[str]) -> Outputs:
        """`wanted` holds the keys that will be read, such as "logits" or "features.stage3". Others may be left out."""
        raise NotImplementedError

    def describe(self) -> dict[str, str]:
        """Rows for the closing table."""
        return {"model": self.name, "parameters": f"{self.parameter_count() / 1e6:.2f} M"}

    def parameter_count(self) -> int:
        """As it would be deployed."""
        return sum(parameter.numel() for parameter in self.parameters())

    def licence(self) -> str:
        """That of the weights that it began with, if it is known."""
        return ""

    def why_missing(self, key: str) -> str:
        """A sentence on why this output is absent, and what to do about it."""
        return ""

    def prepare_frozen(self, dtype: torch.dtype) -> None:
        """Called on a teacher's model once its weights are final, to make inference under autocast cheaper."""


class Student(Model):
    """A model that can be trained and saved."""

    origin: Origin | None = None
    """Set by the core on a student that it loaded."""

    capturable = False
    """Whether a CUDA graph may replay its training pass: no Python state or random number steers that."""

    quantised = False
    """Whether it rounds as an int8 runtime will. Such a student marks its ranges with `with_int8_range`."""

    def exportable(self, wanted: Sequence[str]) -> nn.Module:
        """A copy on the CPU that takes the values of the task's `exported_inputs`, and gives a tuple of `wanted`."""
        raise UserError(f"{self.name} can't be exported.")

    def plain(self) -> nn.Module:
        """The module that a user would call in a program of their own."""
        return self

    def save(self, folder: Path) -> None:
        save_model(self, str(folder / "model.safetensors"))

    def load(self, folder: Path) -> None:
        load_model(self, folder / "model.safetensors")

    def heads(self) -> list[nn.Module]:
        """What is not backbone, for `train.backbone_lr` and `train.freeze`."""
        return []

    def refit_head(self, split: Split, rows: np.ndarray) -> None:
        """Fit the last layer to these labelled rows outright, where that is cheap.

        The audition calls it after a short run, which leaves a head far less trained than the features under it.
        """

    def module_at(self, path: str) -> nn.Module:
        """The module that a user means by `path`. Raises AttributeError if there is none."""
        return self.get_submodule(path)

    def training_modules(self, device: torch.device) -> AbstractContextManager[Any]:
        """Entered around a stage's steps, to swap in modules that compute the same but train better on this device."""
        return nullcontext()

    def synchronised_norm(self, module: nn.Module) -> type[nn.SyncBatchNorm] | None:
        """The class that this module of its own takes while several GPUs train it, if it is a batch norm."""
        return nn.SyncBatchNorm if type(module).forward is nn.BatchNorm2d.forward else None
