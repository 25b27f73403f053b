"""A backbone as a teacher."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from kdforge import ModelContext, Split, Teacher
from kdforge_plugins.classify.teacher import AdaptOptions, ClassifierTeacher, Finetune
from kdforge_plugins.vision.images.split import ImageSplit
from kdforge_plugins.vision.models.family import Family
from kdforge_plugins.vision.models.image_model import ImageModel

Policy = Literal["none", "randaugment", "trivialaugment", "augmix"]


@dataclass(frozen=True, kw_only=True)
class ImageFinetune(Finetune):
    policy: Annotated[Policy | None, "unset: `augment.policy`"] = None


@dataclass(frozen=True, kw_only=True)
class TeacherOptions(AdaptOptions):
    finetune: ImageFinetune = ImageFinetune()
    probe: Annotated[
        Literal["embedding", "stages"],
        "what a probe reads; `stages` adds the earlier stages, which helps on small images",
    ] = "embedding"

    def probed_output(self) -> str:
        return "features.stage_means" if self.probe == "stages" else "embedding"

    def finetuning_split(self, train: Split) -> Split:
        if self.finetune.policy and isinstance(train, ImageSplit) and train.augment:
            return replace(train, augment=replace(train.augment, policy=self.finetune.policy))
        return train


def image_teacher(context: ModelContext, family: Family, options: TeacherOptions) -> Teacher:
    backbone = family.build(context)
    backbone.spec = family.framed_as_student(backbone.spec, context)
    return ClassifierTeacher(ImageModel(backbone, classes=None), context, options)
