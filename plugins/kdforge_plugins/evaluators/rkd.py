from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from kdforge import Outputs, Targets
from kdforge_plugins.evaluators.embeddings import OnEmbeddings
from kdforge_plugins.losses.rkd_angle import rkd_angle
from kdforge_plugins.losses.rkd_distance import rkd_distance


class Rkd(OnEmbeddings):
    """Both RKD losses on the validation set.

    Gives `rkd.distance`, `rkd.angle`, and `rkd.loss`, which is their sum at the default weights of 25 and 50.
    """

    lower_is_better = ("rkd.distance", "rkd.angle", "rkd.loss")

    def __init__(self, *, batch_size: Annotated[int, Field(ge=3), "samples that are related at a time"] = 64) -> None:
        super().__init__()
        self._batch_size = batch_size

    def measure(self, student: Tensor, teacher: Tensor) -> dict[str, float]:
        count = max(1, round(len(student) / self._batch_size))
        batches = [
            (Outputs(embedding=student_batch), Outputs(embedding=teacher_batch), Targets())
            for student_batch, teacher_batch in zip(
                student.tensor_split(count), teacher.tensor_split(count), strict=True
            )
        ]
        distance = float(torch.stack([rkd_distance(*batch) for batch in batches]).mean())
        angle = float(torch.stack([rkd_angle(*batch) for batch in batches]).mean())
        return {"rkd.distance": distance, "rkd.angle": angle, "rkd.loss": 25 * distance + 50 * angle}
