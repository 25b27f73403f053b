"""Super-resolution networks as teachers and students."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat

from kdforge import Adaptation, ModelContext, Teacher, UserError, grouped_options
from kdforge_plugins.loading.own_module import OwnModule
from kdforge_plugins.loading.weights import Checkpointed, load_strictly
from kdforge_plugins.vision.super_resolution.edsr import Edsr
from kdforge_plugins.vision.super_resolution.enlarger import Backbone, Enlarger
from kdforge_plugins.vision.super_resolution.fidelity import psnr
from kdforge_plugins.vision.super_resolution.pixels import as_bytes, bicubic

_SCORED_PICTURES = 16

Width = Annotated[int, Field(ge=1, le=1024), "channels"]
Depth = Annotated[int, Field(ge=1, le=256), "residual blocks"]


@dataclass(eq=False, repr=False, kw_only=True)
class Family(Checkpointed):
    def create(self, scale: int) -> Backbone:
        raise NotImplementedError

    def build(self, context: ModelContext) -> Backbone:
        if "scale" not in context.facts:
            raise UserError('enlarges pictures, so it needs data with a scale, such as use = "photographs".', "use")
        backbone = self.create(context.facts["scale"])
        if self.weights and not context.saved:
            load_strictly(backbone.module, self.state_for(backbone.module, context), self.weights)
        return backbone


@dataclass(eq=False, repr=False, kw_only=True)
class EdsrFamily(Family):
    width: Width = 16
    depth: Depth = 4

    def create(self, scale: int) -> Backbone:
        net, name = Edsr(scale, self.width, self.depth), f"edsr {self.width}x{self.depth}"
        return Backbone(net, name, scale, net.stages, net.reach, layout=torch.channels_last, capturable=True)


@dataclass(eq=False, repr=False, kw_only=True)
class OwnFamily(OwnModule, Family):
    factory: Annotated[
        str, "a function or class in it that gives an `nn.Module`; it is passed `scale` if it takes that"
    ]
    stages: Annotated[tuple[str, ...], Field(max_length=4), "module paths that end with `stage4`"] = ()
    white: Annotated[PositiveFloat, "the value of white in its RGB input and output, usually 1 or 255"] = 1.0
    reach: Annotated[NonNegativeInt, "pixels of margin around each piece of a large picture"] = 48

    def create(self, scale: int) -> Backbone:
        return Backbone(self.module(scale=scale), self.factory, scale, self.stages, self.reach, self.white)


@dataclass(eq=False, repr=False, kw_only=True)
class LargeEdsr(EdsrFamily):
    width: Width = 32
    depth: Depth = 8


@dataclass(frozen=True, kw_only=True)
class Pretrain:
    steps: Annotated[NonNegativeInt | None, "unset: 3,000, or none if it is given `weights`"] = None
    batch_size: Annotated[int, Field(ge=2)] = 16
    lr: PositiveFloat = 2e-3


@dataclass(frozen=True, kw_only=True)
class TeacherOptions:
    train: Pretrain = Pretrain()


class EnlargerTeacher(Teacher):
    def __init__(self, context: ModelContext, family: Family, options: TeacherOptions) -> None:
        self._model, self._settings = Enlarger(family.build(context)), options.train
        self._usual_steps = 0 if family.weights else 3000
        super().__init__(self._model)

    def fit(self, adaptation: Adaptation) -> None:
        settings = self._settings
        if steps := self._usual_steps if settings.steps is None else settings.steps:
            keys = {"epochs": min(steps, 1_000_000), "max_steps": steps, "clip": 1.0, "weight_decay": 0.0}
            adaptation.train(self._model, adaptation.data.train, batch_size=settings.batch_size, lr=settings.lr, **keys)
        if not adaptation.trial:
            self._compare_with_bicubic(adaptation)

    def _compare_with_bicubic(self, adaptation: Adaptation) -> None:
        val, scale = adaptation.data.val, self._model.input_form.scale
        rows = np.arange(min(len(val), _SCORED_PICTURES))
        made, truth = (
            as_bytes(adaptation.outputs(self._model, val, rows, "prediction")),
            val.batch_targets(rows, 0).truth,
        )
        pairs = zip(made, as_bytes(truth), strict=True)
        lead = np.mean([psnr(own, sharp, scale) - psnr(bicubic(sharp, scale), sharp, scale) for own, sharp in pairs])
        if lead <= 0:
            advice = "Check its `weights` and `white`, or raise teacher.train.steps."
            adaptation.console.warn(f"the teacher is {-lead:.2f} dB below a bicubic enlargement. {advice}")


@grouped_options
def edsr_teacher(context: ModelContext, family: LargeEdsr, options: TeacherOptions) -> Teacher:
    """An EDSR-style network (Lim et al. 2017). With no `weights` it is trained first, and later runs reuse it."""
    return EnlargerTeacher(context, family, options)


@grouped_options
def own_teacher(context: ModelContext, family: OwnFamily, options: TeacherOptions) -> Teacher:
    """Your own super-resolution `nn.Module`. With no `weights` it is trained first, unless `train.steps` is 0."""
    return EnlargerTeacher(context, family, options)


@grouped_options
def edsr_student(context: ModelContext, family: EdsrFamily) -> Enlarger:
    """An EDSR-style network (Lim et al. 2017), of any width and depth."""
    return Enlarger(family.build(context))


@grouped_options
def own_student(context: ModelContext, family: OwnFamily) -> Enlarger:
    """Your own super-resolution `nn.Module`. Its source is saved with it."""
    return Enlarger(family.build(context))
