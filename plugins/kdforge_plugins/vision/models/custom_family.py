"""The user's own image classifier."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field
from safetensors import safe_open
from torch import nn

from kdforge import ModelContext, Student, Teacher, UserError, grouped_options
from kdforge_plugins.loading.own_module import OwnModule
from kdforge_plugins.loading.weights import load_strictly
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models import tracing
from kdforge_plugins.vision.models.backbone import Backbone
from kdforge_plugins.vision.models.family import Family
from kdforge_plugins.vision.models.student import StudentOptions, image_student
from kdforge_plugins.vision.models.teacher import TeacherOptions, image_teacher


@dataclass(eq=False, repr=False, kw_only=True)
class AnyModule(Family):
    """A module of which nothing is known but what tracing finds."""

    source_key: ClassVar[str] = "factory"

    stages: Annotated[
        tuple[str, ...], Field(max_length=4), "module paths that end with `stage4`; unset: found by tracing"
    ] = ()
    part: Annotated[
        str | int | None, "if it returns several things, the key or the place of its logits or features; unset: found"
    ] = None

    def build(self, context: ModelContext) -> Backbone:
        """A module that ends in features is given a classifier."""
        classes, saved = len(context.classes), context.saved
        backbone = self.create(max(classes, 1), saved)
        backbone.find_output(self.part)
        calls, output = backbone.trace()
        if head := backbone.find_classifier(calls, output):
            if self.weights and not saved:
                backbone.load_checkpoint(self.state_for(backbone.module, context), self.weights)
            if saved and not _fits(head, saved):
                backbone.reset_classifier(max(classes, 1))
            return backbone
        if output.ndim not in (2, 4):
            raise UserError(
                f"should return logits, features or a map, not the shape {tuple(output.shape)}.", self.source_key
            )
        if self.weights and not saved:
            load_strictly(backbone.module, self.state_for(backbone.module, context), self.weights)
        pool = nn.AdaptiveAvgPool2d(1) if output.ndim == 4 else nn.Identity()
        classifier = nn.Linear(output.shape[1], max(classes, 1))
        backbone.module = nn.Sequential(
            OrderedDict(
                backbone=backbone.module,
                part=_Part(backbone.output),
                pool=pool,
                flatten=nn.Flatten(),
                classifier=classifier,
            )
        )
        backbone.stages, backbone.has_head = [f"backbone.{path}" for path in backbone.stages], False
        backbone.output = None
        return backbone


def _fits(head: tracing.Call, saved: Path) -> bool:
    """Whether the module's own classifier was kept. A new one has a bias, which that may lack."""
    with safe_open(saved / "model.safetensors", "pt") as file:
        own = {f"{head.path}.{name}": list(each.shape) for name, each in head.module.named_parameters()}
        keys = (key for key in file.keys() if key.rpartition(".")[0] == head.path)  # noqa: SIM118
        return own == {key: file.get_slice(key).get_shape() for key in keys}


@dataclass(eq=False, repr=False, kw_only=True)
class Custom(AnyModule, OwnModule):
    factory: Annotated[
        str, "a function or class in it that gives an `nn.Module`; it is passed `num_classes` if it takes that"
    ]

    def create(self, classes: int, saved: Path | None) -> Backbone:
        module = self.module(num_classes=classes)
        # The factory may load weights of its own, so the model counts as trained.
        spec = self.spec_from(ImageSpec(size=(224, 224)))
        backbone = Backbone(module, self.factory, spec, trained=True, stages=list(self.stages))
        backbone.takes_channels_last = backbone.runs_channels_last()
        return backbone


class _Part(nn.Module):
    def __init__(self, key: str | int | None) -> None:
        super().__init__()
        self.key = key

    def forward(self, result: Any) -> Any:
        return tracing.part_of(result, self.key)


@grouped_options
def custom_teacher(context: ModelContext, family: Custom, options: TeacherOptions) -> Teacher:
    """Your own `nn.Module`. Its input is 224 px with ImageNet's mean and deviation, unless you say otherwise."""
    return image_teacher(context, family, options)


@grouped_options
def custom_student(context: ModelContext, family: Custom, options: StudentOptions) -> Student:
    """Your own `nn.Module`. Its source is saved with it."""
    return image_student(context, family, options)
