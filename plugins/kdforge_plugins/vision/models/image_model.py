"""A network that takes images as bytes, and clips of them."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from kdforge import Outputs
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models.backbone import Backbone, read_config
from kdforge_plugins.vision.models.network_model import NetworkModel


class ImageModel(NetworkModel):
    input_form: ImageSpec
    _scale: Tensor
    _shift: Tensor

    def __init__(self, backbone: Backbone, classes: list[str] | None) -> None:
        super().__init__(backbone, classes)
        self.set_input_spec(backbone.spec)

    def set_input_spec(self, spec: ImageSpec) -> None:
        self.input_form = self.backbone.spec = spec
        mean, std = torch.tensor(spec.mean), torch.tensor(spec.std)
        self.register_buffer("_scale", 1 / (255 * std), persistent=False)
        self.register_buffer("_shift", -mean / std, persistent=False)

    def forward(self, inputs: Tensor, wanted: Collection[str] = ()) -> Outputs:
        """`inputs`: (B, H, W, channels) bytes, where clips have time after B. Floats are as for `outputs_of`."""
        if inputs.is_floating_point():
            return self.outputs_of(inputs, wanted)
        return self.outputs_of(torch.addcmul(self._shift, inputs, self._scale).movedim(-1, -3), wanted)

    def outputs_of(self, inputs: Tensor, wanted: Collection[str]) -> Outputs:
        """`inputs`: (B, channels, H, W), normalised. The outputs of (B, time, channels, H, W) are means over time."""
        if inputs.ndim == 5:
            return _over_time(self.outputs_of(inputs.flatten(0, 1), wanted), inputs.shape[1])
        return super().outputs_of(inputs if self.backbone.takes_channels_last else inputs.contiguous(), wanted)

    def describe(self) -> dict[str, str]:
        return super().describe() | {"input": "{} x {}".format(*self.input_form.size)}

    def why_missing(self, key: str) -> str:
        return "It takes clips: single images have no time." if key == "features.frames" else super().why_missing(key)

    def saved_config(self) -> dict[str, Any]:
        return {"preprocessing": {key: value for key, value in asdict(self.input_form).items() if key != "view_size"}}

    def load(self, folder: Path) -> None:
        super().load(folder)
        device = self._scale.device
        self.set_input_spec(TypeAdapter(ImageSpec).validate_python(read_config(folder)["preprocessing"]))
        self.to(device)


def _over_time(each: Outputs, frames: int) -> Outputs:
    def pooled(part: Any) -> Any:
        return None if part is None else part.unflatten(0, (-1, frames)).mean(1)

    features = {name: pooled(part) for name, part in each.features.items()}
    features["frames"] = each.embedding.unflatten(0, (-1, frames))
    return Outputs(logits=pooled(each.logits), embedding=pooled(each.embedding), features=features)
