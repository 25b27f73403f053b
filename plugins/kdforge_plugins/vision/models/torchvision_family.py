"""Classifiers from torchvision."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator
from torchvision import models

from kdforge import ModelContext, Student, Teacher, grouped_options, suggest
from kdforge_plugins.loading.hub import downloading
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models.backbone import Backbone, at_size
from kdforge_plugins.vision.models.family import Family, grey_stem, imagenet_namings
from kdforge_plugins.vision.models.student import StudentOptions, image_student
from kdforge_plugins.vision.models.teacher import TeacherOptions, image_teacher

_WITH_SIDE_CLASSIFIERS = ("googlenet", "inception_v3")


def _weights_of(name: str) -> Any:
    architecture, _, tag = name.partition(".")
    return models.get_model_weights(architecture)[tag.upper() or "DEFAULT"]


def _known(name: str) -> str:
    architecture, classifiers = name.partition(".")[0], models.list_models(models)
    if architecture not in classifiers:
        raise ValueError(f'torchvision has no classifier "{architecture}". {suggest(architecture, classifiers)}')
    try:
        _weights_of(name)
    except KeyError:
        tagged = [f"{architecture}.{weights.name}" for weights in models.get_model_weights(architecture)]
        raise ValueError(f'torchvision has no weights "{name}". {suggest(name, tagged)}') from None
    return name


@dataclass(eq=False, repr=False, kw_only=True)
class Torchvision(Family):
    model: Annotated[str, AfterValidator(_known), "such as `resnet34`, or with its weights `resnet50.IMAGENET1K_V1`"]
    pretrained: Annotated[bool, "start from the published weights"] = True

    def create(self, classes: int, saved: Path | None) -> Backbone:
        architecture, published = self.model.partition(".")[0], _weights_of(self.model)
        preset = published.transforms()
        side = preset.crop_size[0]
        own = ImageSpec(
            size=(side, side),
            interpolation=preset.interpolation.value,
            mean=tuple(preset.mean),
            std=tuple(preset.std),
            crop_pct=side / (preset.resize_size[0] + 1e-6),  # so that rounding down gives the published size
        )
        spec, download = self.spec_from(own), self.pretrained and not (self.weights or saved)
        arguments: dict[str, Any] = {"num_classes": classes} if saved else {}
        if architecture.startswith("vit_") and not download:
            arguments["image_size"] = spec.size[0]
        if architecture in _WITH_SIDE_CLASSIFIERS and not download:
            arguments |= {
                "aux_logits": False,
                "init_weights": False,
                "transform_input": self.pretrained and self.channels == 3,
            }
        with downloading(self.model) if download else at_size(self.model, spec.size):
            module = models.get_model(architecture, weights=published if download else None, **arguments)
        if architecture in _WITH_SIDE_CLASSIFIERS:  # no loss would train them
            module.aux_logits, module.AuxLogits = False, None
        if self.channels == 1:
            grey_stem(module)
        backbone = Backbone(module, self.model, spec, imagenet_namings() if download else [], download, capturable=True)
        if saved:  # as it was for training, where the classifier always gets a bias
            backbone.reset_classifier(classes)
        return backbone


@grouped_options
def torchvision_teacher(context: ModelContext, family: Torchvision, options: TeacherOptions) -> Teacher:
    """Any of torchvision's classifiers."""
    return image_teacher(context, family, options)


@grouped_options
def torchvision_student(context: ModelContext, family: Torchvision, options: StudentOptions) -> Student:
    """Any of torchvision's classifiers."""
    return image_student(context, family, options)
