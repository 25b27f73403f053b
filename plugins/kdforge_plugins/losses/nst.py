import torch.nn.functional as F
from torch import Tensor

from kdforge import LossContext, declare
from kdforge_plugins.losses.maps import Features, MapLoss, pairs
from kdforge_plugins.losses.numerics import gram_gap


@declare(weight="auto", capturable=True, samplewise=True)
class Nst(MapLoss):
    """Match the spread of spatial patterns over the channels.

    Each channel of a map (B, C, H, W) is scaled to unit length over its positions. With k(a, b) = (a·b)², the loss is
    mean k(t, t) + mean k(s, s) - 2 · mean k(s, t). Huang and Wang 2017, "Like What You Like".
    """

    def __init__(self, context: LossContext, *, features: Features = pairs("stage3")) -> None:
        super().__init__(context, features, project=False, spatial=True)

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        # The three means are the squared distance between the two sides' (HW, HW) second moments.
        return gram_gap(*(_patterns(maps) for maps in (student, teacher))).mean()


def _patterns(maps: Tensor) -> Tensor:
    """(B, HW, C). A channel that a ReLU has nearly silenced counts as silent, or its gradient would be huge."""
    return F.normalize(maps.flatten(2), dim=2, eps=1e-4).mT / maps.shape[1] ** 0.5
