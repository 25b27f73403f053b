from pydantic import PositiveFloat
from torch import Tensor

from kdforge import LossContext, declare
from kdforge_plugins.losses.maps import Features, MapLoss, pairs
from kdforge_plugins.losses.numerics import kl_rows


@declare(weight="auto", capturable=True, samplewise=True)
class Cwd(MapLoss):
    """Match each channel's distribution over the positions.

    T² · Σ KL(teacher ‖ student) / (B·C), between softmaxes over HW of maps (B, C, H, W) divided by T. The student's
    channels are projected where they differ. Shu et al. 2021,
    "Channel-wise Knowledge Distillation for Dense Prediction".
    """

    def __init__(
        self, context: LossContext, *, features: Features = pairs("stage3"), temperature: PositiveFloat = 1.0
    ) -> None:
        super().__init__(context, features, project=True, spatial=True)
        self.temperature = temperature

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        return (
            self.temperature**2 * kl_rows(*(maps.flatten(2) / self.temperature for maps in (student, teacher))).mean()
        )
