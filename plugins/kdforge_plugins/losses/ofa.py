from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, declare
from kdforge_plugins.losses.labels import over_labels
from kdforge_plugins.losses.maps import map_of, pooled_to
from kdforge_plugins.losses.numerics import both, precise, without_autocast

_BRANCH_WIDTH, _BRANCH_SIDE = 256, 4


@declare(capturable=True)
class Ofa(nn.Module):
    """Teach the logits, and a small classifier on each of the student's stages, whatever the teacher's family.

    -mean Σ_c [(p_t + y)^e - y] · log p_s with y one-hot, summed over the logits (B, C) and the branches. y is zero
    for an unlabelled row, and a mixed row counts each label by its share. Hao et al. 2023, "One-for-All". The
    paper's branches have a block for each remaining stride; these pool to 4x4 and have one.
    """

    def __init__(
        self,
        context: LossContext,
        *,
        stages: Annotated[tuple[str, ...], "the student's features that get a branch"] = ("stage2", "stage3", "stage4"),
        exponent: Annotated[float, Field(ge=1), "above 1, the label's class counts for more"] = 1.0,
        temperature: PositiveFloat = 1.0,
    ) -> None:
        super().__init__()
        self.stages, self.exponent, self.temperature = stages, exponent, temperature
        classes = context.teacher.logits.shape[1]
        self.branches = nn.ModuleList(_branch(map_of(context.student, name).shape[1], classes) for name in stages)

    @without_autocast
    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        student_logits, teacher_logits = both(student.logits, teacher.logits)
        soft = (teacher_logits / self.temperature).softmax(1)

        def enhanced(labels: Tensor) -> Tensor:
            hot = F.one_hot(labels, soft.shape[1]).to(soft.dtype) * targets.labelled[:, None]
            return (soft + hot) ** self.exponent - hot

        every = [student_logits]
        for name, branch in zip(self.stages, self.branches, strict=True):
            maps = precise(map_of(student, name))
            every.append(branch(pooled_to(maps, tuple(min(side, _BRANCH_SIDE) for side in maps.shape[2:]))))
        return -(over_labels(targets, enhanced) * (torch.stack(every) / self.temperature).log_softmax(2)).sum() / len(
            student_logits
        )


def _branch(channels: int, classes: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False),
        nn.Conv2d(channels, _BRANCH_WIDTH, 1, bias=False),
        nn.BatchNorm2d(_BRANCH_WIDTH),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(_BRANCH_WIDTH, classes),
    )
