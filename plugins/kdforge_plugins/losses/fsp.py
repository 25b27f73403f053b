from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor

from kdforge import LossContext, Outputs, Targets, UserError, declare
from kdforge_plugins.losses.maps import Features, MapLoss, pairs, same_size
from kdforge_plugins.losses.numerics import without_autocast


@declare(weight="auto", capturable=True)
class Fsp(MapLoss):
    """Match how each stage's channels relate to the next stage's.

    For consecutive maps flattened to (C₁, HW) and (C₂, HW), per sample G = F₁ F₂ᵀ / HW; the mean squared error,
    summed over the neighbouring pairs, each with the later one's weight. The student's channels are projected where
    they differ. Yim et al. 2017, "A Gift from Knowledge Distillation", which pools by maximum; this averages.
    """

    def __init__(self, context: LossContext, *, features: Features = pairs("stage2", "stage3", "stage4")) -> None:
        if len(features) < 2:
            raise UserError("should name two stages or more: this loss relates each to the next.", "features")
        super().__init__(context, features, project=True)

    @without_autocast
    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        errors = [
            F.mse_loss(_flow(earlier[0], later[0]), _flow(earlier[1], later[1]))
            for earlier, later in pairwise(self.maps(student, teacher))
        ]
        return self.weighted_sum([errors[0].new_zeros(()), *errors])


def _flow(earlier: Tensor, later: Tensor) -> Tensor:
    earlier, later = (maps.flatten(2) for maps in same_size(earlier, later))
    return (earlier / earlier.shape[2]) @ later.mT
