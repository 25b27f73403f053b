import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from kdforge import Candidate, CandidateContext, Console, Dataset, DefaultsContext, Panel, Split
from kdforge_plugins.classify.report import Answers
from kdforge_plugins.classify.task import Classifying
from kdforge_plugins.classify.value_tasks import Numbers, SeveralLabels
from kdforge_plugins.vision.classify import offers
from kdforge_plugins.vision.classify.defaults import default_tables
from kdforge_plugins.vision.classify.report import with_images
from kdforge_plugins.vision.classify.template import recipe_for
from kdforge_plugins.vision.datasets.files import given_images, images_in
from kdforge_plugins.vision.images import raw
from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.split import ImageSplit


class Classification(Classifying):
    """One class for each image."""

    def baseline_augmentations(self, augment: dict[str, Any]) -> list[dict[str, Any]]:
        """The recipe's own, with crops if it has none, and the default: what suits a teacher may not suit labels."""
        if "crop" not in augment:  # another plugin's data set
            return [augment]
        own = augment | {"crop": "resized"} if augment["crop"] == "none" else augment
        plain = json.loads(json.dumps(vars(Augment())))
        return [own] if own == plain else [own, plain]

    def showing(self, split: Any, panel: Panel, answers: Answers) -> Panel:
        return with_images(split, panel, answers) if isinstance(split, ImageSplit) else panel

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

    def defaults(self, context: DefaultsContext) -> dict[str, Any]:
        return default_tables(context)

    def input_form(self, preprocessing: dict[str, Any]) -> ImageSpec:
        return TypeAdapter(ImageSpec).validate_python(preprocessing)

    def template(
        self,
        data: Dataset,
        data_table: str,
        hardware: dict[str, Any],
        console: Console,
        *,
        teacher: str = "",
        student: str = "",
    ) -> str:
        return recipe_for(self, data, data_table, hardware, console, teacher, student)

    def candidates_named(self, role: str, name: str, context: CandidateContext) -> list[Candidate]:
        return offers.named(role, name, context)

    def example_item(self) -> str:
        return '"photo.jpg"'

    def samples_in(self, items: Any) -> Iterable[Any]:
        return images_in(items)

    def to_predict(self, items: Sequence[Any]) -> tuple[list[str], Split]:
        sources = given_images(items, self.facts)
        return [source.name for source in sources], ImageSplit(sources, np.full(len(sources), -1))


class Multilabel(SeveralLabels, Classification):
    """Any number of labels for each image."""


class Regression(Numbers, Classification):
    """One or more numbers for each image."""
