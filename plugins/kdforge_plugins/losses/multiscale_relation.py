from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, declare
from kdforge_plugins.losses.distances import relative_distances
from kdforge_plugins.losses.gram import gram_error
from kdforge_plugins.losses.maps import Features, MapLoss, map_of, pairs, pooled_to
from kdforge_plugins.losses.numerics import both, without_autocast

Scales = Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], Field(min_length=1), 'of the "gram" relation']


@declare(weight="auto", relational=lambda options: options["relation"] == "distance", capturable=True)
class MultiscaleRelation(MapLoss):
    """Match a relation at several stages and scales.

    "gram" is the `gram` loss on each map (B, C, H, W) pooled to each scale, never below one pixel, averaged over
    the scales and then, by their weights, over the stages.
    "distance" pools each stage to a vector, projects the student's to the teacher's widest stage, takes each side's
    weighted average of relative distance matrices, and compares them as `rkd_distance` does.
    """

    def __init__(
        self,
        context: LossContext,
        *,
        features: Features = pairs("stage3", "stage4"),
        relation: Literal["gram", "distance"] = "gram",
        scales: Scales = (1.0, 0.5, 0.25),
    ) -> None:
        super().__init__(context, features, project=relation == "gram")
        self.relation, self.scales = relation, scales
        self.total_weight = sum(pair.weight for pair in features)
        if relation == "distance":
            width = max(teacher_width for _, teacher_width in self.channels)
            self.projections = nn.ModuleList(
                nn.Linear(student_width, width, bias=False) for student_width, _ in self.channels
            )

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        sizes = [tuple(max(1, int(side * scale)) for side in student.shape[2:]) for scale in self.scales]
        return torch.stack([gram_error(pooled_to(student, size), pooled_to(teacher, size)) for size in sizes]).mean()

    @without_autocast
    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        if self.relation == "gram":
            return super().forward(student, teacher, targets) / self.total_weight
        student_distances, teacher_distances = [], []
        for pair, projection in zip(self.pairs, self.projections, strict=True):
            own, other = both(map_of(student, pair.student), map_of(teacher, pair.teacher))
            student_distances.append(relative_distances(projection(own.mean((2, 3)))))
            teacher_distances.append(relative_distances(other.mean((2, 3))))
        return F.huber_loss(
            self.weighted_sum(student_distances) / self.total_weight,
            self.weighted_sum(teacher_distances) / self.total_weight,
        )
