"""What every task on whole images shares."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from kdforge import Facts, Split, Task
from kdforge_plugins.vision.datasets.files import given_images, images_in
from kdforge_plugins.vision.images import raw
from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.split import ImageSplit


class OnImages(Task):
    facts: Facts

    def baseline_augmentations(self, augment: dict[str, Any]) -> list[dict[str, Any]]:
        """The recipe's own, with crops if it has none, and the default: what suits a teacher may not suit labels."""
        if "crop" not in augment:  # another plugin's data set
            return [augment]
        own = augment | {"crop": "resized"} if augment["crop"] == "none" else augment
        plain = json.loads(json.dumps(vars(Augment())))
        return [own] if own == plain else [own, plain]

    def exported_inputs(self, spec: ImageSpec | raw.RawSpec, inputs: Any) -> dict[str, Tensor]:
        if isinstance(spec, raw.RawSpec):
            return {"image": inputs}
        mean, std = (torch.tensor(values, device=inputs.device) for values in (spec.mean, spec.std))
        return {"pixels": ((inputs / 255 - mean) / std).movedim(-1, -3).contiguous()}

    def raw_form(self, spec: ImageSpec) -> raw.RawSpec:
        return raw.RawSpec(spec)

    def preparation(self, spec: ImageSpec) -> tuple[nn.Module, Mapping[int, str]]:
        return raw.Preparation(spec), raw.AXES

    def largest_sizes(self, spec: Any) -> Mapping[int, int]:
        return dict.fromkeys((1, 2), raw.LONGEST_SIDE) if isinstance(spec, raw.RawSpec) else {}

    def input_form(self, preprocessing: dict[str, Any]) -> ImageSpec:
        return TypeAdapter(ImageSpec).validate_python(preprocessing)

    def example_item(self) -> str:
        return '"photo.jpg"'

    def samples_in(self, items: Any) -> Iterable[Any]:
        return images_in(items)

    def to_predict(self, items: Sequence[Any]) -> tuple[list[str], Split]:
        sources = given_images(items, self.facts)
        return [source.name for source in sources], ImageSplit(sources, np.full(len(sources), -1))
