"""Models that take a user's tensors as they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models import tracing
from kdforge_plugins.vision.models.backbone import Backbone
from kdforge_plugins.vision.models.network_model import NetworkModel

Shapes = Mapping[str, Sequence[Any]]
"""One sample's tensors by name, each as its type and then its shape. A lone one has an empty name."""


def made_up(shapes: Shapes, count: int) -> Any:
    """A batch that any model takes: noise for floats, and for whole numbers zero, or one in a mask."""
    noise, named = torch.Generator().manual_seed(0), {}
    for name, (kind, *shape) in shapes.items():
        tensor = torch.full((count, *shape), int("mask" in name), dtype=getattr(torch, kind))
        named[name] = tensor.normal_(generator=noise) if tensor.is_floating_point() else tensor
    return named.get("", named)


def picture_spec(inputs: Any) -> ImageSpec | None:
    """For a batch of (B, channels, H, W) floats, whose maps are then found as an image model's are."""
    inputs = inputs.get("pixel_values") if isinstance(inputs, Mapping) else inputs
    if not (isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.is_floating_point()):
        return None
    _, channels, height, width = inputs.shape
    return ImageSpec(size=(height, width), mean=(0.0,) * channels, std=(1.0,) * channels)


@dataclass(eq=False, kw_only=True)
class TensorBackbone(Backbone):
    """Traced on `inputs`: a tensor, a dict of keywords, or a tuple of arguments."""

    inputs: Any

    def call(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping):
            return self.module(**inputs)
        return self.module(*inputs) if isinstance(inputs, tuple | list) else self.module(inputs)

    def example(self) -> Any:
        device = next(self.module.parameters(), torch.zeros(())).device
        return tree_map_only(Tensor, lambda part: part.to(device, copy=True), self.inputs)

    def inputs_from(self, tensors: Sequence[Tensor]) -> Any:
        return dict(zip(self.inputs, tensors, strict=True)) if isinstance(self.inputs, Mapping) else tensors[0]

    def as_map(self, tensor: Tensor) -> Tensor:
        return super().as_map(tensor) if picture_spec(self.inputs) else tensor

    def stage_paths(self) -> list[str]:
        """With no maps to go by, the quarters of its longest list of like blocks."""
        if self.stages or picture_spec(self.inputs):
            return super().stage_paths()
        lists = [
            [f"{path}.{name}".lstrip(".") for name, _ in module.named_children()]
            for path, module in self.module.named_modules()
            if isinstance(module, nn.ModuleList | nn.Sequential) and len(set(map(type, module))) == 1
        ]
        return tracing.quarters(max(lists, key=len)) if lists else []


class TensorModel(NetworkModel):
    def __init__(self, backbone: Backbone, classes: list[str] | None, shapes: Shapes) -> None:
        super().__init__(backbone, classes)
        self.input_form = dict(shapes)

    def saved_config(self) -> dict[str, Any]:
        return {"inputs": self.input_form}
