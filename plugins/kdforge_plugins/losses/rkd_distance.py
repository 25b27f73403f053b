from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from kdforge import Outputs, Targets, declare
from kdforge_plugins.losses.distances import relative_distances
from kdforge_plugins.losses.numerics import MASKED, both, kl_rows

Form = Annotated[Literal["huber", "softmax"], "compare the values, or distributions made from them"]


@declare(weight="auto", relational=True, capturable=True)
def rkd_distance(
    student: Outputs,
    teacher: Outputs,
    targets: Targets,
    *,
    form: Form = "huber",
    temperature: Annotated[PositiveFloat, "of the softmax form"] = 0.07,
) -> Tensor:
    """Match the distances between samples.

    Embeddings (B, D) of any two widths give (B, B) Euclidean distances, each side divided by its off-diagonal mean.
    "huber" averages the Huber loss over all B² entries: Park et al. 2019, "Relational Knowledge Distillation".
    "softmax" is not from that paper: it averages over rows the KL between softmaxes of -distance / T, leaving out
    each sample's distance to itself, which would otherwise take all the mass.
    """
    student_distances, teacher_distances = map(relative_distances, both(student.embedding, teacher.embedding))
    if form == "huber":
        return F.huber_loss(student_distances, teacher_distances)
    itself = torch.eye(len(student_distances), dtype=torch.bool, device=student_distances.device)
    return kl_rows(
        *((-side / temperature).masked_fill(itself, MASKED) for side in (student_distances, teacher_distances))
    ).mean()
