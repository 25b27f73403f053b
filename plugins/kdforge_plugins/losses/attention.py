import torch.nn.functional as F
from torch import Tensor

from kdforge import LossContext, declare
from kdforge_plugins.losses.maps import Features, MapLoss, pairs


@declare(weight="auto", capturable=True, samplewise=True)
class Attention(MapLoss):
    """Match where in the image each stage is active.

    For a map F of (B, C, H, W), q is the channel mean of F², flattened and at unit length; the mean of (q_s - q_t)².
    Zagoruyko and Komodakis 2017, "Paying More Attention to Attention".
    """

    def __init__(self, context: LossContext, *, features: Features = pairs("stage3")) -> None:
        super().__init__(context, features, project=False, spatial=True)

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        student_energy, teacher_energy = (F.normalize((maps * maps).sum(1).flatten(1)) for maps in (student, teacher))
        return F.mse_loss(student_energy, teacher_energy)
