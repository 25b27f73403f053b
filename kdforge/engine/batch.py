"""What one step is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kdforge.api.outputs import Outputs, Targets


@dataclass(frozen=True)
class Batch:
    """`inputs` is this process's share, and `counts` every process's size. The rest is for the whole batch."""

    inputs: Any
    counts: Sequence[int]
    teacher: Outputs
    targets: Targets
