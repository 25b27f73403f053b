import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from kdforge import Candidate, CandidateContext, Console, Dataset, Facts, Reporter, Split
from kdforge_plugins.classify.task import Classifying
from kdforge_plugins.vision.classify import offers
from kdforge_plugins.vision.classify.report import ImageReport
from kdforge_plugins.vision.classify.template import recipe_for
from kdforge_plugins.vision.datasets.files import given_images
from kdforge_plugins.vision.images.augment import Augment
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.images.split import ImageSplit


class Classification(Classifying):
    """One class for each image."""

    facts: Facts = Dataset.facts

    def __init__(self, facts: Facts = facts) -> None:
        self.facts = facts

    def baseline_augmentations(self, augment: dict[str, Any]) -> list[dict[str, Any]]:
        """The recipe's own, with crops if it has none, and the default: what suits a teacher may not suit labels."""
        if "crop" not in augment:  # another plugin's data set
            return [augment]
        own = augment | {"crop": "resized"} if augment["crop"] == "none" else augment
        plain = json.loads(json.dumps(vars(Augment())))
        return [own] if own == plain else [own, plain]

    def reporters(self, data: Dataset) -> list[Reporter]:
        return [ImageReport(data)]

    def exported_inputs(self, spec: ImageSpec, inputs: Any) -> dict[str, Tensor]:
        mean, std = (torch.tensor(values, device=inputs.device) for values in (spec.mean, spec.std))
        return {"pixels": ((inputs / 255 - mean) / std).movedim(-1, -3).contiguous()}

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

    def to_predict(self, items: Sequence[Any]) -> tuple[list[str], Split]:
        sources = given_images(items, self.facts)
        return [source.name for source in sources], ImageSplit(sources, np.full(len(sources), -1))
