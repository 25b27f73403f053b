from torch import Tensor

from kdforge import LossContext, declare
from kdforge_plugins.losses.maps import Features, MapLoss, pairs
from kdforge_plugins.losses.numerics import gram_gap


def gram_error(student: Tensor, teacher: Tensor) -> Tensor:
    _, channels, height, width = student.shape
    return gram_gap(student.flatten(2), teacher.flatten(2)).mean() / float(channels**2 * height * width) ** 2


@declare(weight="auto", capturable=True)
class Gram(MapLoss):
    """Match how channels vary together within each sample.

    For a map F flattened to (C, HW), G = F Fᵀ / (C·H·W); the mean squared error between the two sides' G.
    The student's channels are projected where they differ. The style loss of Gatys et al. 2016.
    """

    def __init__(self, context: LossContext, *, features: Features = pairs("stage3", "stage4")) -> None:
        super().__init__(context, features, project=True)

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        return gram_error(student, teacher)
