"""A plain image classifier from any library, with what is known of it."""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_model
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kdforge import UserError, load_state
from kdforge_plugins.loading.weights import State, load_strictly
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models import tracing


@dataclass(eq=False)
class Backbone:
    """`namings` are the known names of the classifier's outputs; ImageNet's have two. `stages` are module paths.

    `trained` and `has_head` say whether weights were loaded, and held a classifier. `output` picks among several
    results. `capturable` is as for `Student`. Whatever isn't given is found by tracing a forward pass.
    """

    module: nn.Module
    name: str
    spec: ImageSpec
    namings: list[list[str]] = field(default_factory=list)
    trained: bool = False
    stages: list[str] = field(default_factory=list)
    has_head: bool = True
    takes_channels_last: bool = True
    capturable: bool = False
    output: str | int | None = None
    traces_unlisted_stages: bool = False  # in place of asking timm

    def run(self, pixels: Tensor) -> Tensor:
        output = tracing.part_of(self.call(pixels), self.output)
        if output is None:
            raise UserError("the model returns no tensor.", "model")
        return output[:, None] if output.ndim == 1 else output

    def call(self, inputs: Any) -> Any:
        return self.module(inputs)

    def inputs_from(self, tensors: Sequence[Tensor]) -> Any:
        """What `run` takes, from an exported file's inputs."""
        return tensors[0]

    def licence(self) -> str:
        return ""

    def as_map(self, tensor: Tensor) -> Tensor:
        return tracing.as_map(tensor, self.spec.size)

    def find_output(self, named: str | int | None = None) -> None:
        """Of several results: the one `named`, or else "logits", the first that a classifier made, or the only one."""
        results: list[Any] = []
        with self.module.register_forward_hook(lambda module, given, result: results.append(result)):
            calls, _ = self.trace()
        if not (parts := tracing.parts_of(results[0])):
            return
        classified = (key for key, part in parts.items() if tracing.find_classifier(calls, part))
        only = list(parts) if len(parts) == 1 else []
        usual = [named] if named is not None else ["logits", *classified, "pooler_output", *only]
        if (key := next((key for key in usual if key in parts), None)) is None:
            shapes = ", ".join(f"{key!r} is {tuple(part.shape[1:])}" for key, part in parts.items())
            raise UserError(f"should name one of the things that {self.name} returns: {shapes}.", "part")
        self.output = key

    def trace(self) -> tuple[list[tracing.Call], Tensor]:
        pixels = self.example()
        with at_size(self.name, tree_leaves(pixels)[0].shape[1:]):
            return tracing.trace(self.module, lambda: self.run(pixels))

    def stage_paths(self) -> list[str]:
        return self.stages or tracing.find_stages(self.trace()[0], self.spec.size)

    def example(self) -> Any:
        shape = (self.spec.channels, *self.spec.size)
        device = next(self.module.parameters(), torch.zeros(())).device
        return torch.linspace(-1, 1, torch.Size(shape).numel(), device=device).view(1, *shape)

    def runs_channels_last(self) -> bool:
        """Code that flattens its maps with `view` doesn't."""
        pixels = torch.zeros(2, self.spec.channels, *self.spec.size).to(memory_format=torch.channels_last)
        try:
            with torch.no_grad():
                copy.deepcopy(self.module).eval().to(memory_format=torch.channels_last)(pixels)
        except Exception:
            return False
        return True

    def find_classifier(self, calls: list[tracing.Call], output: Tensor) -> tracing.Call | None:
        return tracing.find_classifier(calls, output)

    def classifier(self) -> tracing.Call:
        found = self.find_classifier(*self.trace())
        if found is None:
            raise UserError(
                f"{self.name} doesn't end in a linear classifier, so its embedding can't be found.", "model"
            )
        return found

    def reset_classifier(self, classes: int) -> None:
        call = self.classifier()
        old: Any = call.module
        new = (
            nn.Linear(old.in_features, classes)
            if isinstance(old, nn.Linear)
            else nn.Conv2d(old.in_channels, classes, 1)
        )
        self.module.set_submodule(call.path, new.to(old.weight.device))

    def load_checkpoint(self, state: State, path: Path) -> None:
        head = self.classifier()
        weight = state.get(f"{head.path}.weight")
        self.has_head, self.trained, self.namings = weight is not None, True, []
        if weight is not None and len(weight) != head.result.shape[1]:
            self.reset_classifier(len(weight))
        load_strictly(self.module, state, path, optional="" if self.has_head else head.path)

    def merge_branches(self, keep: str) -> None:
        """For export, join what was apart only for training. The module at the path `keep` stays."""

    def write(self, folder: Path, classes: list[str]) -> dict[str, Any]:
        """Save the weights as the network's own library does. Returns what that library needs in `config.json`."""
        # Channels-last weights can't be written as they lie.
        save_model(self.module.to(memory_format=torch.contiguous_format), str(folder / "model.safetensors"))
        return {}

    def read(self, folder: Path) -> None:
        saved, own = load_file(folder / "model.safetensors"), self.module.state_dict()
        kept = {own[key].data_ptr() for key in saved if key in own}
        tied = {key: value for key, value in own.items() if key not in saved and value.data_ptr() in kept}
        load_state(self.module, tied | saved)  # a file holds tied weights once


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / "config.json").read_bytes())
    except ValueError as error:
        raise UserError(f"{folder / 'config.json'} is damaged ({error}).") from error


@contextmanager
def at_size(name: str, shape: tuple[int, ...]) -> Iterator[None]:
    try:
        yield
    except (AssertionError, RuntimeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{name} can't take inputs of {' x '.join(map(str, shape))}: {error}", "size") from error
