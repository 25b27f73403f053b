"""Image models from Hugging Face transformers."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from kdforge import UserError
from kdforge_plugins.images.form import ImageForm, Interpolation
from kdforge_plugins.models.hub import SAFELY, load_classifier, quiet_transformers, read_classifier, save_classifier
from kdforge_plugins.models.network import Family, Network, downloading, imagenet_namings, read_config
from kdforge_plugins.models.student import ImageStudent
from kdforge_plugins.models.teacher import ImageTeacher

_RESAMPLING: dict[int, Interpolation] = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


@dataclass(eq=False, kw_only=True)
class TransformersNetwork(Network):
    arguments: dict[str, Any]

    def run(self, pixels: Tensor) -> Tensor:
        return self.module(pixel_values=pixels, **self.arguments).logits

    def write(self, folder: Path, classes: list[str]) -> dict[str, Any]:
        save_classifier(self.module, folder, classes)
        return read_config(folder)

    def read(self, folder: Path) -> None:
        read_classifier(self.module, folder)


@dataclass(eq=False, repr=False, kw_only=True)
class Transformers(Family):
    model: Annotated[str, "a name on the hub, or a folder from `save_pretrained`"]
    pretrained: Annotated[bool, "start from its weights"] = True

    def create(self, classes: int, saved: Path | None) -> Network:
        library = quiet_transformers()
        if self.channels != 3:
            raise UserError("these models take three channels.", "channels")
        auto, download = library.AutoModelForImageClassification, self.pretrained and not (self.weights or saved)
        with downloading(self.model):
            config = library.AutoConfig.from_pretrained(saved or self.model, **SAFELY)
            if saved:
                own = ImageForm(**read_config(saved)["preprocessing"])
            else:
                own = _form_of(library.AutoImageProcessor.from_pretrained(self.model, **SAFELY).to_dict())
            module, has_head, namings = load_classifier(auto, self.model, config, download)
        if namings and len(namings[0]) == 1000 and namings[0][0].startswith("tench"):
            namings = imagenet_namings()
        form = self.form_from(own)
        resizes = "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
        arguments = {"interpolate_pos_encoding": True} if resizes else {}
        return TransformersNetwork(module, self.model, form, namings, download, has_head=has_head, arguments=arguments)


def _form_of(processor: dict[str, Any]) -> ImageForm:
    """Processors resize to a height and a width, or resize the shorter side and then crop."""
    size, crop = (
        dict(processor["size"]),
        dict(processor.get("crop_size") or {}) if processor.get("do_center_crop") else {},
    )
    shorter = size.get("shortest_edge")
    resized = (shorter, shorter) if shorter else (size["height"], size["width"])
    final = (crop["height"], crop["width"]) if crop else resized
    crop_pct = min(1.0, final[0] / (resized[0] + 1e-6)) if final != resized else 1.0
    if shorter and processor.get("crop_pct"):  # ConvNeXt's processor, which ResNet shares, squashes from 384 up
        crop_pct, shorter = (processor["crop_pct"], shorter) if shorter < 384 else (1.0, None)
    normalises = processor.get("do_normalize", True)
    return ImageForm(
        size=final,
        interpolation=_RESAMPLING.get(int(processor.get("resample", 3)), "bicubic"),
        mean=tuple(processor["image_mean"]) if normalises else (0.0,) * 3,
        std=tuple(processor["image_std"]) if normalises else (1.0,) * 3,
        crop_pct=crop_pct,
        fit="crop" if shorter else "squash",
    )


@dataclass(eq=False, repr=False)
class TransformersTeacher(Transformers, ImageTeacher):
    """An image model from Hugging Face, such as `facebook/dinov2-small`. Needs `kdforge[transformers]`."""


@dataclass(eq=False, repr=False)
class TransformersStudent(Transformers, ImageStudent):
    """An image model from Hugging Face, such as `microsoft/resnet-18`. Needs `kdforge[transformers]`."""
