import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import TypeAdapter
from torch import Tensor

from kdforge import Calibration, Console, Dataset, Outputs, Reporter, Split, Student, Targets, Task, UserError
from kdforge_plugins.datasets.files import images_under
from kdforge_plugins.images import on_device
from kdforge_plugins.images.augment import Augment
from kdforge_plugins.images.form import ImageForm
from kdforge_plugins.images.sources import File, Picture, Source
from kdforge_plugins.images.split import ImageSplit
from kdforge_plugins.tasks.class_report import ClassReport
from kdforge_plugins.tasks.temperature import Temperature
from kdforge_plugins.tasks.template import recipe_for


class Classification(Task):
    """One class for each image."""

    baseline_loss = "ce"
    evaluators = ("accuracy", "relation")
    predicts_from = ("logits",)
    score, score_scale, score_unit = "top1", 100.0, "points"

    def scores(self, outputs: Outputs, targets: Targets) -> Tensor | None:
        if outputs.logits is None:
            return None
        return torch.where(targets.labelled, (outputs.logits.argmax(1) == targets.labels).float(), torch.nan)

    def baseline_options(self) -> dict[str, Any]:
        return {"label_smoothing": 0.1}

    def baseline_augmentations(self, augment: dict[str, Any]) -> list[dict[str, Any]]:
        """The recipe's own, with crops if it has none, and the default: what suits a teacher may not suit labels."""
        if "crop" not in augment:  # another plugin's data set
            return [augment]
        own = augment | {"crop": "resized"} if augment["crop"] == "none" else augment
        plain = json.loads(json.dumps(vars(Augment())))
        return [own] if own == plain else [own, plain]

    def weak_teacher_advice(self, teacher: dict[str, Any]) -> str:
        return (
            super().weak_teacher_advice(teacher) if teacher.get("adapt") == "finetune" else 'try `adapt = "finetune"`'
        )

    def reporters(self, data: Dataset) -> list[Reporter]:
        return [ClassReport(data)]

    def calibration(self, student: Student, data: Dataset) -> Calibration:
        return Temperature(student, data)

    def exported_inputs(self, form: ImageForm, inputs: Any) -> dict[str, Tensor]:
        if isinstance(inputs, dict):
            inputs = on_device.resampled(
                inputs, form, next(iter(inputs.values())).new_tensor(form.fill, dtype=torch.float32)
            )
        mean, std = (torch.tensor(values, device=inputs.device) for values in (form.mean, form.std))
        return {"pixels": ((inputs / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()}

    def input_form(self, preprocessing: dict[str, Any]) -> ImageForm:
        return TypeAdapter(ImageForm).validate_python(preprocessing)

    def template(self, data: Dataset, data_table: str, hardware: dict[str, Any], console: Console) -> str:
        return recipe_for(data, data_table, hardware, console)

    def to_predict(self, items: Sequence[Any]) -> tuple[list[str], Split]:
        """Items are files, folders or Pillow images."""
        sources: list[Source] = []
        for item in items:
            if isinstance(item, Image.Image):
                sources.append(Picture(item, f"image {len(sources)}"))
            elif Path(item).is_dir():
                found = [File(path) for _, path in images_under(Path(item))]
                if not found:
                    raise UserError(f"{item} holds no images.")
                sources += found
            elif Path(item).exists():
                sources.append(File(str(item)))
            else:
                raise UserError(f"{item} does not exist.")
        return [source.name for source in sources], ImageSplit(sources, np.full(len(sources), -1))

    def predictions(self, names: Sequence[str], outputs: Outputs, classes: list[str]) -> Iterator[dict[str, Any]]:
        if outputs.logits is None:
            raise UserError(
                "this student was trained with no classes. Its embeddings come from kdforge.load(RUN).embed."
            )
        confidences, labels = outputs.logits.softmax(1).max(1)
        for name, label, confidence in zip(names, labels.tolist(), confidences.tolist(), strict=True):
            yield {"path": name, "label": classes[label], "confidence": round(confidence, 6)}
