"""What every family of image models shares: its options, and building a backbone from them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat
from timm.data import ImageNetInfo
from torch import nn

from kdforge import ModelContext, UserError
from kdforge_plugins.loading.weights import Checkpointed
from kdforge_plugins.vision.images.input_spec import Fit, ImageSpec, Interpolation
from kdforge_plugins.vision.models.backbone import Backbone

Side = Annotated[int, Field(ge=1, le=8192)]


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

    def framed_as_student(self, spec: ImageSpec, context: ModelContext) -> ImageSpec:
        """So that a teacher sees the same part of each image."""
        student = context.student_form
        return self.framed(spec, student.fit, student.frame_aspect) if isinstance(student, ImageSpec) else spec


@dataclass(eq=False, repr=False, kw_only=True)
class Family(Checkpointed, Preprocessing):
    """A library of models. A subclass adds its own options, and gives `create`."""

    keeps_its_head: ClassVar[bool] = False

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
