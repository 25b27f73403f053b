"""A plain image classifier from any library, and the options that all libraries share."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat
from safetensors.torch import load_file, save_model
from timm.data import ImageNetInfo
from torch import Tensor, nn

from kdforge import ModelContext, UserError, load_state
from kdforge_plugins.loading.weights import Checkpointed, State, load_strictly
from kdforge_plugins.vision.images.input_spec import Fit, ImageSpec, Interpolation
from kdforge_plugins.vision.models import tracing

Side = Annotated[int, Field(ge=1, le=8192)]


@dataclass(eq=False)
class Backbone:
    """`namings` are the known names of the classifier's outputs; ImageNet's have two. `stages` are module paths."""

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

    def run(self, pixels: Tensor) -> Tensor:
        output = tracing.part_of(self.module(pixels), self.output)
        if output is None:
            raise UserError("the model returns no tensor.", "model")
        return output

    def as_map(self, tensor: Tensor) -> Tensor:
        return tracing.as_map(tensor, self.spec.size)

    def trace(self) -> tuple[list[tracing.Call], Tensor]:
        pixels = self.example()
        with at_size(self.name, pixels.shape[1:]):
            return tracing.trace(self.module, lambda: self.run(pixels))

    def stage_paths(self) -> list[str]:
        return self.stages or tracing.find_stages(self.trace()[0], self.spec.size)

    def example(self) -> Tensor:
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

    def classifier(self) -> tracing.Call:
        found = tracing.find_classifier(*self.trace())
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


@dataclass(eq=False, repr=False, kw_only=True)
class Preprocessing:
    """The keys that change how a model takes its images."""

    size: Annotated[Side | tuple[Side, Side] | None, "a side, or [height, width]; unset: the weights' own"] = None
    crop_pct: Annotated[
        float | None, Field(gt=0, le=1), "the central share that evaluation keeps; unset: the weights' own"
    ] = None
    interpolation: Annotated[Interpolation | None, "unset: the weights' own"] = None
    mean: Annotated[tuple[float, ...] | None, "of each channel, from 0 to 1; unset: the weights' own"] = None
    std: Annotated[tuple[PositiveFloat, ...] | None, "unset: the weights' own"] = None
    channels: Annotated[Literal[1, 3], "1 for grey input"] = 3

    @property
    def shape(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def spec_from(self, own: ImageSpec) -> ImageSpec:
        """The weights' own preprocessing, with the user's changes."""
        statistics = {}
        for name, given, default in (("mean", self.mean, own.mean), ("std", self.std, own.std)):
            values = given or (default if len(default) == self.channels else (sum(default) / len(default),))
            if len(values) not in (1, self.channels):
                raise UserError(f"should hold one number, or one for each of {self.channels} channels.", name)
            statistics[name] = tuple(map(float, values)) * (self.channels // len(values))
        size = self.shape or own.size
        return replace(
            own,
            size=size,
            frame_aspect=size[1] / size[0],
            crop_pct=self.crop_pct or own.crop_pct,
            interpolation=self.interpolation or own.interpolation,
            mean=statistics["mean"],
            std=statistics["std"],
        )

    def framed(self, spec: ImageSpec, fit: Fit, aspect: float) -> ImageSpec:
        """Padding or squashing is chosen to keep the whole image, so then nothing is cropped unless asked."""
        whole = fit != spec.fit and fit != "crop" and not self.crop_pct
        return replace(spec, fit=fit, frame_aspect=aspect, crop_pct=1.0 if whole else spec.crop_pct)


@dataclass(eq=False, repr=False, kw_only=True)
class Family(Checkpointed, Preprocessing):
    """A library of models. A teacher or a student is a family and a role together."""

    def create(self, classes: int, saved: Path | None) -> Backbone:
        """The network with its own classifier, or with one of `classes` outputs if it has none.

        With `saved`, download nothing and give it `classes` outputs: its weights are about to be read from there.
        """
        raise NotImplementedError

    def build(self, context: ModelContext) -> Backbone:
        backbone = self.create(max(len(context.classes), 1), context.saved)
        if self.weights and not context.saved:
            backbone.load_checkpoint(self.state_for(backbone.module, context), self.weights)
        return backbone


def imagenet_namings() -> list[list[str]]:
    """Readable names, which a student takes when the data has no labels, and the WordNet ids of ImageNet's folders."""
    info = ImageNetInfo()
    ids = list(info.label_names())
    return [[f"{info.label_name_to_description(name)} ({name})" for name in ids], ids]


def grey_stem(module: nn.Module) -> None:
    """Make the first convolution take one channel, as if that channel were given three times."""
    stem = next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    stem.weight, stem.in_channels = nn.Parameter(stem.weight.detach().sum(1, keepdim=True)), 1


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
