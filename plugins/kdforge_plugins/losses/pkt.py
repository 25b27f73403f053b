from torch import Tensor

from kdforge import Outputs, Targets, declare
from kdforge_plugins.losses.numerics import both, without_autocast

_TINY = 1e-7


@declare(weight=30000, relational=True, capturable=True)
@without_autocast
def pkt(student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
    """Match each sample's distribution over its neighbours.

    For embeddings (B, D), K = (cosine + 1) / 2 with each row scaled to sum to 1; the mean over B² of
    K_t · log(K_t / K_s). Passalis and Tefas 2018,
    "Learning Deep Representations with Probabilistic Knowledge Transfer".
    """
    student_odds, teacher_odds = map(_affinities, both(student.embedding, teacher.embedding))
    return (teacher_odds * ((teacher_odds + _TINY) / (student_odds + _TINY)).log()).mean()


def _affinities(points: Tensor) -> Tensor:
    directions = points / (points.norm(dim=1, keepdim=True) + _TINY)
    affinities = directions @ directions.T + 1
    return affinities / affinities.sum(1, keepdim=True)
