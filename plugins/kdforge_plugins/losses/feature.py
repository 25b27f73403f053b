from typing import Annotated

import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from kdforge import LossContext, declare
from kdforge_plugins.losses.maps import FEATURES_HELP, MapLoss, Pair


class FeaturePair(Pair):
    mse: NonNegativeFloat | None = None
    cosine: NonNegativeFloat | None = None


@declare(weight=8, capturable=True, samplewise=True)
class Feature(MapLoss):
    """Match features directly, through a learned projection.

    mse · mean squared error + cosine · (1 - mean cosine similarity), between the teacher's map (B, C, H, W) or
    embedding and the student's after a 1x1 projection. The cosine is over each sample's whole map.
    With `cosine = 0` it is Romero et al. 2015, "FitNets". Matching an attention stage position by position can hurt
    a convolutional student, so the default is the embedding.
    """

    def __init__(
        self,
        context: LossContext,
        *,
        features: Annotated[
            tuple[FeaturePair, ...], Field(min_length=1), f"{FEATURES_HELP}, and their own `mse` and `cosine`"
        ] = (FeaturePair(student="embedding", teacher="embedding"),),
        mse: NonNegativeFloat = 0.5,
        cosine: NonNegativeFloat = 0.5,
    ) -> None:
        super().__init__(context, features, project="always")
        self.features, self.mse, self.cosine = features, mse, cosine

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        pair = self.features[number]
        mse, cosine = self.mse if pair.mse is None else pair.mse, self.cosine if pair.cosine is None else pair.cosine
        alike = F.cosine_similarity(student.flatten(1), teacher.flatten(1)).mean() if cosine else 1
        return mse * F.mse_loss(student, teacher) + cosine * (1 - alike)
