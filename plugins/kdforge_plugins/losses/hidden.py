import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets
from kdforge_plugins.losses.maps import Features, pairs
from kdforge_plugins.losses.numerics import without_autocast
from kdforge_plugins.losses.sequences import mean_over, sequences_of


class Hidden(nn.Module):
    """Match hidden states, token by token. Both models need the same tokenizer.

    For features of (B, positions, D): the mean squared error over the positions that are not padding, after a learned
    projection of the student's where the widths differ. As Jiao et al. 2020, "TinyBERT", but each position is first
    standardised, so that one weight suits any model.
    """

    def __init__(self, context: LossContext, *, features: Features = pairs("stage4")) -> None:
        super().__init__()
        self.pairs = features
        widths = [[side.shape[2] for side in sequences_of(context.student, context.teacher, p)[:2]] for p in features]
        self.projections = nn.ModuleList(
            nn.Identity() if student_width == teacher_width else nn.Linear(student_width, teacher_width)
            for student_width, teacher_width in widths
        )

    @without_autocast
    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        errors = []
        for pair, projection in zip(self.pairs, self.projections, strict=True):
            student_states, teacher_states, real = sequences_of(student, teacher, pair)
            student_states, teacher_states = (
                F.layer_norm(side, teacher_states.shape[2:]) for side in (projection(student_states), teacher_states)
            )
            errors.append(pair.weight * mean_over((student_states - teacher_states).square().mean(2), real))
        return torch.stack(errors).sum()
