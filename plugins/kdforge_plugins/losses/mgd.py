from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from kdforge import LossContext, declare
from kdforge_plugins.losses.maps import Features, MapLoss, pairs


@declare(weight=7e-5, order_matters=True, capturable=True)
class Mgd(MapLoss):
    """Rebuild the teacher's map from the student's with some channels blanked.

    The student's map (B, C, H, W) is projected where the channels differ, a random share of each sample's channels
    is zeroed, and a 3x3 convolution, a ReLU and another 3x3 convolution follow; the summed squared error over B.
    Yang et al. 2022, "Masked Generative Distillation".
    """

    def __init__(
        self,
        context: LossContext,
        *,
        features: Features = pairs("stage4"),
        masked: Annotated[float, Field(ge=0, lt=1), "the share of channels that is zeroed"] = 0.15,
    ) -> None:
        super().__init__(context, features, project=True)
        self.masked = masked
        self.generators = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True), nn.Conv2d(width, width, 3, padding=1)
            )
            for _, width in self.channels
        )

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        kept = torch.rand(*student.shape[:2], 1, 1, device=student.device) >= self.masked
        return F.mse_loss(self.generators[number](student * kept), teacher, reduction="sum") / len(student)
