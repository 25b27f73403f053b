import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, declare
from kdforge_plugins.losses.maps import Features, MapLoss, pairs, pooled_to
from kdforge_plugins.losses.numerics import without_autocast

_MOST_WIDTH = 512


@declare(weight=5, capturable=True)
class Review(MapLoss):
    """Match each stage of the teacher with a blend of that stage of the student and all its deeper ones.

    From deep to shallow, each map (B, C, H, W) goes through a 1x1 convolution and batch norm, is blended with the
    enlarged deeper result by two sigmoid gates, and goes through a 3x3 convolution and batch norm. Each stage's error
    is the mean squared error at full size and pooled to those of 4, 2 and 1 below its height, weighted 1, 1/2, 1/4...
    Chen et al. 2021, "Distilling Knowledge via Knowledge Review". List `features` from shallow to deep.
    """

    def __init__(self, context: LossContext, *, features: Features = pairs("stage3", "stage4")) -> None:
        super().__init__(context, features, project=False)
        width = min(_MOST_WIDTH, self.channels[-1][0])
        self.entries = nn.ModuleList(_normed(student_width, width, 1) for student_width, _ in self.channels)
        self.gates = nn.ModuleList(nn.Conv2d(2 * width, 2, 1) for _ in features[:-1])
        self.exits = nn.ModuleList(_normed(width, teacher_width, 3) for _, teacher_width in self.channels)

    @without_autocast
    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        errors, deeper = [], None
        for number, (student_map, teacher_map) in reversed(list(enumerate(self.maps(student, teacher)))):
            blend = self.entries[number](student_map)
            if deeper is not None:
                deeper = F.interpolate(deeper, blend.shape[2:])
                gates = self.gates[number](torch.cat([blend, deeper], 1)).sigmoid()
                blend = blend * gates[:, :1] + deeper * gates[:, 1:]
            errors.append(self.compare(self.exits[number](blend), teacher_map, number))
            deeper = blend
        return self.weighted_sum(errors[::-1])

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        gap = student - teacher  # pooling is linear, so the difference is pooled once
        levels = [gap, *(pooled_to(gap, (side, side)) for side in (4, 2, 1) if side < gap.shape[2])]
        errors = torch.stack([level.square().mean() / 2**depth for depth, level in enumerate(levels)])
        return errors.sum() / (2 - 0.5 ** (len(levels) - 1))


def _normed(given: int, width: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(given, width, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(width))
