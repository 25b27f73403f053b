"""Image models from Hugging Face transformers."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from kdforge import ModelContext, UserError
from kdforge_plugins.images.form import ImageForm
from kdforge_plugins.models.hub import SAFELY, load_classifier, quiet_transformers, read_classifier, save_classifier
from kdforge_plugins.models.network import Family, Network, downloading, imagenet_namings, read_config
from kdforge_plugins.models.processor import form_of
from kdforge_plugins.models.student import ImageStudent
from kdforge_plugins.models.teacher import ImageTeacher

_CENTRED = ("vit", "beit", "siglip", "mobilenet")  # whose published weights take pixels from -1 to 1


def _usual_form(config: Any) -> ImageForm:
    side = getattr(getattr(config, "vision_config", config), "image_size", 224)
    form = ImageForm(size=(side, side) if isinstance(side, int) else tuple(side))
    is_centred = config.model_type.startswith(_CENTRED) and config.model_type not in ("vit_mae", "vit_msn")
    return replace(form, mean=(0.5,) * 3, std=(0.5,) * 3) if is_centred else form


@dataclass(eq=False, kw_only=True)
class TransformersNetwork(Network):
    arguments: dict[str, Any]
    takes_bgr: bool

    def run(self, pixels: Tensor) -> Tensor:
        return self.module(pixel_values=pixels.flip(1) if self.takes_bgr else pixels, **self.arguments).logits

    def write(self, folder: Path, classes: list[str]) -> dict[str, Any]:
        save_classifier(self.module, folder, classes)
        return read_config(folder) | {"takes_bgr": self.takes_bgr}

    def read(self, folder: Path) -> None:
        read_classifier(self.module, folder)


@dataclass(eq=False, repr=False, kw_only=True)
class Transformers(Family):
    model: Annotated[str, "a name on the hub, or a folder from `save_pretrained`"]
    pretrained: Annotated[bool, "start from its weights"] = True

    def build(self, context: ModelContext) -> Network:
        self._assumed: ImageForm | None = None
        network = super().build(context)
        if self._assumed and not (self.mean and self.std):
            context.console.warn(
                f"{self.model} has no image processor, so it gets the mean {network.form.mean} and the deviation "
                f"{network.form.std}. If it was trained with others, set `mean` and `std`."
            )
        return network

    def create(self, classes: int, saved: Path | None) -> Network:
        library = quiet_transformers()
        if self.channels != 3:
            raise UserError("these models take three channels.", "channels")
        auto, download = library.AutoModelForImageClassification, self.pretrained and not (self.weights or saved)
        with downloading(self.model):
            config = library.AutoConfig.from_pretrained(saved or self.model, **SAFELY)
            if saved:
                own, takes_bgr = ImageForm(**config.preprocessing), getattr(config, "takes_bgr", False)
            elif Path(self.model).is_dir() and not any(Path(self.model).glob("*processor_config.json")):
                own, takes_bgr = _usual_form(config), False
                self._assumed = own
            else:
                own, takes_bgr = form_of(library.AutoImageProcessor.from_pretrained(self.model, **SAFELY))
            module, has_head, namings = load_classifier(auto, self.model, config, download)
        if namings and len(namings[0]) == 1000 and namings[0][0].startswith("tench"):
            namings = imagenet_namings()
        form = self.form_from(own)
        resizes = "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
        arguments = {"interpolate_pos_encoding": True} if resizes else {}
        return TransformersNetwork(
            module, self.model, form, namings, download, has_head=has_head, arguments=arguments, takes_bgr=takes_bgr
        )


@dataclass(eq=False, repr=False)
class TransformersTeacher(Transformers, ImageTeacher):
    """An image model from Hugging Face, such as `facebook/dinov2-small`. Needs `kdforge[transformers]`."""


@dataclass(eq=False, repr=False)
class TransformersStudent(Transformers, ImageStudent):
    """An image model from Hugging Face, such as `microsoft/resnet-18`. Needs `kdforge[transformers]`."""
