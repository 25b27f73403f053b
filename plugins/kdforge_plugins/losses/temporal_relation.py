import torch
import torch.nn.functional as F
from torch import Tensor

from kdforge import Outputs, Targets, UserError
from kdforge_plugins.losses.maps import Features, pairs
from kdforge_plugins.losses.numerics import both, without_autocast


@without_autocast
def temporal_relation(
    student: Outputs, teacher: Outputs, targets: Targets, *, features: Features = pairs("frames")
) -> Tensor:
    """Match which moments of a sequence are alike.

    For features of (B, time, D), of any two widths: per sample, the (time, time) matrix of cosines; the mean
    squared error. It needs models that give such a feature, which models of single images don't.
    """
    errors = []
    for pair in features:
        if pair.student not in student.features or pair.teacher not in teacher.features:
            raise UserError(
                f'both models must give "{pair.student}" as (time, width), and single images have no time.', "features"
            )
        ours, theirs = both(student.features[pair.student], teacher.features[pair.teacher])
        if ours.ndim != 3 or theirs.ndim != 3 or ours.shape[1] != theirs.shape[1] or ours.shape[1] < 2:
            shapes = f"{tuple(ours.shape[1:])} and {tuple(theirs.shape[1:])}"
            raise UserError(
                f"needs (time, width) with the same two or more moments on both sides, not {shapes}.", "features"
            )
        ours, theirs = F.normalize(ours, dim=2), F.normalize(theirs, dim=2)
        errors.append(pair.weight * F.mse_loss(ours @ ours.mT, theirs @ theirs.mT))
    return torch.stack(errors).sum()
