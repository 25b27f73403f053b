"""Losses on feature maps: which maps are paired, and how they are made comparable."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator
from torch import Tensor, nn

from kdforge import LossContext, Outputs, Targets, UserError
from kdforge_plugins.losses.numerics import both, without_autocast


class Pair(BaseModel):
    """Written as "stage3", as ["stage3", "stage2"], or as { student = "stage3", teacher = "stage2", weight = 2 }."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    student: str
    teacher: str
    weight: PositiveFloat = 1.0

    @model_validator(mode="before")
    @classmethod
    def _spelled_out(cls, written: Any) -> Any:
        if isinstance(written, str):
            written = [written, written]
        if isinstance(written, list | tuple) and len(written) == 2:
            written = {"student": written[0], "teacher": written[1]}
        if not isinstance(written, dict):
            raise ValueError('should be a name such as "stage3", a [student, teacher] pair, or a table.')
        written = {"teacher": written.get("student")} | written
        for name in (written.get("student"), written["teacher"]):
            if isinstance(name, str) and re.fullmatch(r"stage([05-9]|\d\d+)", name):
                raise ValueError(f'no such stage "{name}". Stages run from "stage1" to "stage4", the last.')
        return written


FEATURES_HELP = "names, [student, teacher] pairs, or tables with `student`, `teacher` and `weight`"
Features = Annotated[tuple[Pair, ...], Field(min_length=1), FEATURES_HELP]


def pairs(*names: str) -> tuple[Pair, ...]:
    return tuple(Pair(student=name, teacher=name) for name in names)


def map_of(outputs: Outputs, name: str) -> Tensor:
    """(B, C, H, W). The embedding counts as a map of one pixel."""
    part = outputs.embedding if name == "embedding" else outputs.features[name]
    if part.ndim not in (2, 4):
        raise UserError(f'"{name}" has the shape {tuple(part.shape[1:])}, which is no map.', "features")
    return part if part.ndim == 4 else part[:, :, None, None]


def flat(maps: Tensor) -> Tensor:
    """(B, CHW) in whatever order costs no copy, for sums in which the order doesn't matter."""
    return (maps if maps.is_contiguous() else maps.permute(0, 2, 3, 1)).flatten(1)


def pooled_to(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return maps if maps.shape[2:] == size else F.adaptive_avg_pool2d(maps, (size[0], size[1]))


def same_size(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Pool whichever is larger."""
    size = tuple(map(min, first.shape[2:], second.shape[2:], strict=False))
    return pooled_to(first, size), pooled_to(second, size)


class MapLoss(nn.Module):
    """A weighted sum of `compare` over pairs of maps of the same size.

    With `project`, the student's maps get the teacher's channels from a learned 1x1 convolution: if true, where the
    channels differ, and if "always", everywhere. With `spatial`, a map of one pixel is refused.
    """

    def __init__(
        self, context: LossContext, features: Sequence[Pair], project: bool | str, spatial: bool = False
    ) -> None:
        super().__init__()
        self.pairs = features
        self.projections = nn.ModuleList()
        self.channels = []
        for pair in features:
            student_map, teacher_map = same_size(
                map_of(context.student, pair.student), map_of(context.teacher, pair.teacher)
            )
            if spatial and student_map.shape[2:].numel() == 1:
                advice = "Choose an earlier stage, or a larger size for the model."
                raise UserError(
                    f'"{pair.student}" is 1x1 here, so this loss on positions can\'t vary. {advice}', "features"
                )
            widths = student_map.shape[1], teacher_map.shape[1]
            learned = project == "always" or (project and widths[0] != widths[1])
            self.projections.append(nn.Conv2d(*widths, 1) if learned else nn.Identity())
            self.channels.append(widths)

    def maps(self, student: Outputs, teacher: Outputs) -> Iterator[tuple[Tensor, Tensor]]:
        for pair, projection in zip(self.pairs, self.projections, strict=True):
            student_map, teacher_map = same_size(*both(map_of(student, pair.student), map_of(teacher, pair.teacher)))
            yield projection(student_map), teacher_map

    def compare(self, student: Tensor, teacher: Tensor, number: int) -> Tensor:
        """The loss for the pair at position `number`."""
        raise NotImplementedError

    def weighted_sum(self, values: list[Tensor]) -> Tensor:
        return sum(
            (pair.weight * value for pair, value in zip(self.pairs, values, strict=True)), values[0].new_zeros(())
        )

    @without_autocast
    def forward(self, student: Outputs, teacher: Outputs, targets: Targets) -> Tensor:
        return self.weighted_sum(
            [self.compare(*maps, number) for number, maps in enumerate(self.maps(student, teacher))]
        )
