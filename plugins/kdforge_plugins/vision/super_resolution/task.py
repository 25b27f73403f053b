from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from kdforge import Console, Dataset, Facts, Outputs, Reporter, Split, Targets, Task, UserError, replacing
from kdforge_plugins.vision.datasets.files import given_images, images_in
from kdforge_plugins.vision.images.sources import Source
from kdforge_plugins.vision.super_resolution.crops import Crops
from kdforge_plugins.vision.super_resolution.fidelity import psnr
from kdforge_plugins.vision.super_resolution.pixels import EnlargerSpec, as_bytes, as_floats
from kdforge_plugins.vision.super_resolution.tiles import decoded

_MOST_PIXELS = 260_000_000  # of one enlarged picture


class _Whole(Split):
    """Pictures at their own sizes, so one a batch."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources, self.labelled = sources, np.zeros(len(sources), bool)

    def inputs(self, rows: np.ndarray, view: int, specs: Sequence[EnlargerSpec]) -> list[Tensor]:
        source = self.sources[rows.item()]
        picture = decoded(source)
        if picture.width * picture.height * specs[0].scale ** 2 > _MOST_PIXELS:
            raise UserError(f"{source.name}: enlarged, it would pass the limit of {_MOST_PIXELS:,} pixels.")
        return [torch.from_numpy(np.array(picture))[None]]

    def targets(self, rows: np.ndarray, view: int) -> Targets:
        return Targets()


class SuperResolution(Task):
    """A sharp enlargement of each picture."""

    baseline_loss = "l1"
    evaluators = ("fidelity",)
    predicts_from, predicts_at_once, files_folder = ("prediction",), 1, "enlarged"
    free_axes = {0: "batch", 2: "height", 3: "width"}  # noqa: RUF012
    score, score_unit = "psnr", "dB"

    def __init__(self, facts: Facts) -> None:
        self._facts, self._scale = facts, facts["scale"]

    def scores(self, outputs: Outputs, targets: Targets) -> Tensor | None:
        if outputs.prediction is None:
            return None
        pairs = zip(as_bytes(outputs.prediction), as_bytes(targets.truth), strict=True)
        return torch.tensor([psnr(*pair, self._scale) for pair in pairs], dtype=torch.float64)

    def weak_teacher_advice(self, teacher: dict[str, Any]) -> str:
        return "give it trained `weights`, or raise `teacher.train.steps`"

    def reporters(self, data: Dataset) -> list[Reporter]:
        return [Crops(self._scale)]

    def exported_inputs(self, spec: EnlargerSpec, inputs: Tensor) -> dict[str, Tensor]:
        return {"pixels": as_floats(inputs).contiguous()}

    def input_form(self, preprocessing: dict[str, Any]) -> EnlargerSpec:
        return EnlargerSpec(**preprocessing)

    def template(self, data: Dataset, data_table: str, hardware: dict[str, Any], console: Console) -> str:
        raise UserError("start from the shipped recipe: kdforge run super_resolution --data FOLDER")

    def largest_sizes(self, spec: EnlargerSpec) -> Mapping[int, int]:
        return {2: 512, 3: 512}

    def example_item(self) -> str:
        return '"photo.jpg"'

    def samples_in(self, items: Any) -> Iterable[Any]:
        return images_in(items)

    def to_predict(self, items: Sequence[Any]) -> tuple[list[str], Split]:
        sources = given_images(items, self._facts)
        return [source.name for source in sources], _Whole(sources)

    def predictions(self, names: Sequence[str], outputs: Outputs, classes: list[str]) -> Iterator[dict[str, Any]]:
        for name, picture in zip(names, as_bytes(outputs.prediction), strict=True):
            yield {"path": name, "image": Image.fromarray(picture)}

    def write(self, row: dict[str, Any], folder: Path) -> dict[str, Any]:
        """As a PNG file of the same name, with a number after it if that is taken."""
        stem = Path(row["path"]).stem
        names = (folder / (f"{stem}-{number}.png" if number > 1 else f"{stem}.png") for number in count(1))
        target = next(name for name in names if not (name.exists() or name.is_symlink()))
        with replacing(target) as draft:
            row["image"].save(draft, "PNG", compress_level=1)
        return {"path": row["path"], "enlarged": str(target)}
