"""An image model in the teacher's role."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from kdforge import ModelContext, Split
from kdforge_plugins.classify.teacher import Adapting, Finetune
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.split import ImageSplit
from kdforge_plugins.vision.models.backbone import Family
from kdforge_plugins.vision.models.image_model import ImageModel

Policy = Literal["none", "randaugment", "trivialaugment", "augmix"]


@dataclass(frozen=True, kw_only=True)
class ImageFinetune(Finetune):
    policy: Annotated[Policy | None, "unset: `augment.policy`"] = None


@dataclass(eq=False, repr=False, kw_only=True)
class ImageAdapting(Adapting):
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


@dataclass(eq=False, repr=False)
class ImageTeacher(Family, ImageAdapting):
    def classifier(self, context: ModelContext) -> ImageModel:
        backbone = self.build(context)
        if isinstance(frame := context.student_form, ImageSpec):
            backbone.spec = self.framed(backbone.spec, frame.fit, frame.frame_aspect)
        return ImageModel(backbone, classes=None)
