import torch.nn.functional as F
from torch import Tensor

from kdforge import LossContext, declare
from kdforge_plugins.losses.maps import Features, MapLoss, flat, pairs


@declare(weight="auto", relational=True, capturable=True)
class Similarity(MapLoss):
    """Match which samples activate a stage alike.

    For maps flattened to F of (B, CHW), G = F Fᵀ with its rows scaled to unit length; ‖G_s - G_t‖² / B².
    Tung and Mori 2019, "Similarity-Preserving Knowledge Distillation".
    """

    def __init__(self, context: LossContext, *, features: Features = pairs("stage4")) -> None:
        super().__init__(context, features, project=False)

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        student_gram, teacher_gram = (F.normalize(rows @ rows.T) for rows in (flat(student), flat(teacher)))
        return F.mse_loss(student_gram, teacher_gram)
