import torch.nn.functional as F
from torch import Tensor, nn

from kdforge import LossContext, declare
from kdforge_plugins.losses.maps import Features, MapLoss, pairs


@declare(weight=5, capturable=True)
class Hint(MapLoss):
    """Predict the teacher's standardised maps, so that one weight suits any teacher and no channel drowns the others.

    The mean squared error between the student's map (B, C, H, W), after a learned 1x1 projection and batch norm, and
    the teacher's with each channel standardised over the batch. Romero et al. 2015, "FitNets", has neither norm.
    """

    def __init__(self, context: LossContext, *, features: Features = pairs("stage3", "stage4")) -> None:
        super().__init__(context, features, project=False)
        self.predictors = nn.ModuleList(
            nn.Sequential(nn.Conv2d(student_width, teacher_width, 1, bias=False), nn.BatchNorm2d(teacher_width))
            for student_width, teacher_width in self.channels
        )

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        return F.mse_loss(self.predictors[number](student), F.batch_norm(teacher, None, None, training=True))
