"""What one step is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kdforge.api.data import Split
from kdforge.api.outputs import Outputs, Targets
from kdforge.runtime.hardware import Hardware
from kdforge.teacher.outputs import TeacherOutputs


@dataclass(frozen=True)
class Batch:
    """`inputs` and `own_teacher` are this process's share, and `counts` every share's size. The rest is for all."""

    inputs: Any
    counts: Sequence[int]
    teacher: Outputs
    targets: Targets
    own_teacher: Outputs | None = None


def batch_of(
    split: Split, rows: np.ndarray, view: int, loaded: list[Any], teacher: TeacherOutputs, hardware: Hardware
) -> Batch:
    """`loaded` holds the student's inputs, and then those of the teacher's models that run live."""
    whole, own = teacher.for_batch(rows, loaded[1:], lazily=hardware.world_size > 1)
    return Batch(loaded[0], hardware.share_of(rows)[1], whole, split.batch_targets(rows, view).to(hardware.device), own)
