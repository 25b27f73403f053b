"""An image-text model, such as SigLIP or CLIP, as a teacher that needs only the classes' names."""

import copy
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from kdforge import ModelContext, Teacher, UserError, grouped_options, licence_of
from kdforge_plugins.classify.zero_shot import ByLikeness, phrases_of
from kdforge_plugins.embed.space import Space
from kdforge_plugins.loading.hub import SAFELY, downloading, transformers
from kdforge_plugins.vision.models.backbone import Backbone
from kdforge_plugins.vision.models.family import Preprocessing
from kdforge_plugins.vision.models.image_model import ImageModel
from kdforge_plugins.vision.models.processor import spec_of

PROMPTS = ("a photo of {}.", "a photo of a {}.", "a close-up photo of the {}.", "{}")


class _ImageTower(nn.Module):
    """Its classifier is a placeholder, so that the stored outputs serve any classes."""

    def __init__(self, whole: Any, is_resized: bool) -> None:
        super().__init__()
        self.tower = copy.copy(whole)
        self.tower._modules = {name: part for name, part in whole._modules.items() if not name.startswith("text_")}
        self._arguments = {"interpolate_pos_encoding": True} if is_resized else {}
        self.classifier: nn.Module = nn.Identity()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classifier(self.tower.get_image_features(pixels, **self._arguments).pooler_output)


class _TowerBackbone(Backbone):
    def licence(self) -> str:
        return licence_of(self.name)


class _ImageText(ByLikeness):
    def __init__(self, model: ImageModel, phrases: list[list[str]], whole: Any, tokenizer: Any) -> None:
        super().__init__(model, phrases, whole.text_model, float(whole.logit_scale.detach().exp()))
        self._whole, self._tokenizer = whole, tokenizer

    def embedded(self, texts: list[str], device: torch.device) -> Tensor:
        """SigLIP reads its last position, and was trained on texts that are padded to the full length."""
        config = self._whole.config
        padding = "max_length" if config.model_type.startswith("siglip") else "longest"
        length = config.text_config.max_position_embeddings
        tokens = self._tokenizer(texts, padding=padding, truncation=True, max_length=length, return_tensors="pt")
        return self._whole.get_text_features(tokens["input_ids"]).pooler_output


@dataclass(eq=False, repr=False, kw_only=True)
class ImageTextOptions(Preprocessing):
    model: Annotated[str, "a name on the hub, or a folder from `save_pretrained`"] = "google/siglip-base-patch16-224"
    prompts: Annotated[tuple[str, ...], "each is put around a class's name, and their embeddings are averaged"] = (
        PROMPTS
    )


@grouped_options
def image_text_teacher(context: ModelContext, options: ImageTextOptions) -> Teacher:
    """SigLIP, CLIP or their kin, which guess from the classes' names. Needs `kdforge[transformers]`.

    Only its image tower runs on the samples. As a member of `spreading`, its guesses are improved first.
    For the embedding task it is that tower, and needs no names.
    """
    library, name = transformers(), options.model
    phrases = None if Space.of(context.facts) else phrases_of(context, options.prompts)
    with downloading(name):
        whole = library.AutoModel.from_pretrained(name, dtype="float32", **SAFELY).eval()
        if not all(hasattr(whole, part) for part in ("get_image_features", "text_model", "logit_scale")):
            raise UserError(f"{name} is no image-text model, as SigLIP and CLIP are.", "model")
        own, _ = spec_of(library.AutoImageProcessor.from_pretrained(name, **SAFELY))
        tokenizer = library.AutoTokenizer.from_pretrained(name, **SAFELY)
    spec = options.framed_as_student(options.spec_from(own), context)
    tower = _ImageTower(whole, is_resized=spec.size != own.size)
    backbone = _TowerBackbone(tower, name, spec, trained=True, has_head=False)
    tower.classifier = nn.Linear(backbone.trace()[1].shape[1], 1)
    for parameter in tower.classifier.parameters():
        nn.init.zeros_(parameter)
    model = ImageModel(backbone, classes=None)
    return Teacher(model) if phrases is None else _ImageText(model, phrases, whole, tokenizer)
