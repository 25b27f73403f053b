"""Image models from Hugging Face transformers."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from kdforge import ModelContext, Student, Teacher, UserError, grouped_options, licence_of
from kdforge_plugins.loading.hub import (
    SAFELY,
    downloading,
    load_classifier,
    read_classifier,
    save_classifier,
    transformers,
)
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models.backbone import Backbone, read_config
from kdforge_plugins.vision.models.family import Family, imagenet_namings
from kdforge_plugins.vision.models.processor import spec_of
from kdforge_plugins.vision.models.student import StudentOptions, image_student
from kdforge_plugins.vision.models.teacher import TeacherOptions, image_teacher

_CENTRED = ("vit", "beit", "siglip", "mobilenet")  # whose published weights take pixels from -1 to 1


def _usual_spec(config: Any) -> ImageSpec:
    side = getattr(getattr(config, "vision_config", config), "image_size", 224)
    spec = ImageSpec(size=(side, side) if isinstance(side, int) else tuple(side))
    is_centred = config.model_type.startswith(_CENTRED) and config.model_type not in ("vit_mae", "vit_msn")
    return replace(spec, mean=(0.5,) * 3, std=(0.5,) * 3) if is_centred else spec


@dataclass(eq=False, kw_only=True)
class TransformersBackbone(Backbone):
    arguments: dict[str, Any]
    takes_bgr: bool

    def run(self, pixels: Tensor) -> Tensor:
        return self.module(pixel_values=pixels.flip(1) if self.takes_bgr else pixels, **self.arguments).logits

    def licence(self) -> str:
        return licence_of(self.name)

    def write(self, folder: Path, classes: list[str]) -> dict[str, Any]:
        save_classifier(self.module, folder, classes)
        return read_config(folder) | {"takes_bgr": self.takes_bgr}

    def read(self, folder: Path) -> None:
        read_classifier(self.module, folder)


@dataclass(eq=False, repr=False, kw_only=True)
class Transformers(Family):
    model: Annotated[str, "a name on the hub, or a folder from `save_pretrained`"]
    pretrained: Annotated[bool, "start from its weights"] = True

    def build(self, context: ModelContext) -> Backbone:
        self._assumed: ImageSpec | None = None
        backbone = super().build(context)
        if self._assumed and not (self.mean and self.std):
            context.console.warn(
                f"{backbone.name} has no image processor, so it gets the mean {backbone.spec.mean} and the deviation "
                f"{backbone.spec.std}. If it was trained with others, set `mean` and `std`."
            )
        return backbone

    def config(self, library: Any, saved: Path | None) -> Any:
        return library.AutoConfig.from_pretrained(saved or self.model, **SAFELY)

    def classifier(self, auto: Any, config: Any, download: bool) -> tuple[Any, bool, list[list[str]]]:
        return load_classifier(auto, self.model, config, download)

    def create(self, classes: int, saved: Path | None) -> Backbone:
        library = transformers()
        if self.channels != 3:
            raise UserError("these models take three channels.", "channels")
        auto, download = library.AutoModelForImageClassification, self.pretrained and not (self.weights or saved)
        with downloading(self.model):
            config = self.config(library, saved)
            if saved:
                own, takes_bgr = ImageSpec(**config.preprocessing), getattr(config, "takes_bgr", False)
            elif not self.model or (
                Path(self.model).is_dir() and not any(Path(self.model).glob("*processor_config.json"))
            ):
                own, takes_bgr = _usual_spec(config), False
                self._assumed = own
            else:
                own, takes_bgr = spec_of(library.AutoImageProcessor.from_pretrained(self.model, **SAFELY))
            module, has_head, namings = self.classifier(auto, config, download)
        if namings and len(namings[0]) == 1000 and namings[0][0].startswith("tench"):
            namings = imagenet_namings()
        spec = self.spec_from(own)
        resizes = "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
        arguments = {"interpolate_pos_encoding": True} if resizes else {}
        return TransformersBackbone(
            module,
            self.model or type(module).__name__,
            spec,
            namings,
            download,
            has_head=has_head,
            arguments=arguments,
            takes_bgr=takes_bgr,
        )


@grouped_options
def transformers_teacher(context: ModelContext, family: Transformers, options: TeacherOptions) -> Teacher:
    """An image model from Hugging Face, such as `facebook/dinov2-small`. Needs `kdforge[transformers]`."""
    return image_teacher(context, family, options)


@grouped_options
def transformers_student(context: ModelContext, family: Transformers, options: StudentOptions) -> Student:
    """An image model from Hugging Face, such as `microsoft/resnet-18`. Needs `kdforge[transformers]`."""
    return image_student(context, family, options)
