import torch
from torch import Tensor

from kdforge import Evaluator, Outputs, Targets
from kdforge_plugins.losses.sequences import cosines


class Temporal(Evaluator):
    """Whether the student finds the same frames of a clip alike as the teacher does. Needs no labels.

    Over the cosines of every two frames of every clip, `temporal.correlation` is the Pearson correlation between the
    two models', and `temporal.error` the root of their mean squared difference.
    """

    lower_is_better = ("temporal.error",)

    def __init__(self) -> None:
        self._pairs: list[Tensor] = []

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        if "frames" in teacher.features:
            sides = torch.stack([cosines(side.features["frames"].double()) for side in (student, teacher)])
            first, second = torch.triu_indices(sides.shape[2], sides.shape[3], offset=1)
            self._pairs.append(sides[..., first, second].flatten(1))

    def compute(self) -> dict[str, float]:
        if not self._pairs:
            return {}
        pairs = torch.cat(self._pairs, 1)
        return {
            "temporal.correlation": float(pairs.corrcoef()[0, 1]),
            "temporal.error": float(pairs.diff(dim=0).square().mean().sqrt()),
        }
