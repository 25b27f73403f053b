import copy
import math
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kdforge import Adaptation, ModelContext, Outputs, Part, Teacher, UserError, under
from kdforge_plugins.classify.kinds import kind_in


class Ensemble(Teacher):
    """Several teachers as one. Each keeps its own input, `adapt` and stored outputs.

    The logits are the log of the members' mean probabilities, or for several labels or numbers the mean of theirs.
    The embedding joins theirs, each scaled to unit length so that none drowns the others. Features are the first
    member's.
    """

    def __init__(
        self, context: ModelContext, *, members: Annotated[list[Part], "a [[teacher.members]] table for each"]
    ) -> None:
        self._members: list[Teacher] = [part.build(context) for part in members]
        super().__init__(*(model for member in self._members for model in member.models))
        if len({tuple(member.own_classes) for member in self._members}) > 1:
            raise UserError("the data has no labels, and the members' classes differ.", "members")
        self.own_classes, self._has_classes = self._members[0].own_classes, kind_in(context.facts) == "class"

    def fit(self, adaptation: Adaptation) -> None:
        for number, member in enumerate(self._members):
            with under(f"members.{number}"):
                member.fit(adaptation)

    def unaware_of(self, rows: np.ndarray, adaptation: Adaptation) -> Teacher:
        unaware = copy.copy(self)
        unaware._members = [member.unaware_of(rows, adaptation) for member in self._members]
        return unaware

    def output(self, key: str, sources: Sequence[Outputs]) -> Tensor | None:
        if key not in ("logits", "embedding"):
            return next(self._each(key, sources))
        parts = [part for part in self._each(key, sources) if part is not None]
        if len(parts) < len(self._members):
            return None
        if key == "embedding":
            return torch.cat([F.normalize(part, dim=1) for part in parts], 1)
        if not self._has_classes:
            return torch.stack(parts).mean(0)
        return torch.stack(parts).log_softmax(2).logsumexp(0) - math.log(len(parts))

    def _each(self, key: str, sources: Sequence[Outputs]) -> Iterator[Tensor | None]:
        start = 0
        for member in self._members:
            yield member.output(key, sources[start : start + len(member.models)])
            start += len(member.models)

    def why_missing(self, key: str) -> str:
        return next(filter(None, (member.why_missing(key) for member in self._members)), "")

    def parameter_count(self) -> int:
        return sum(member.parameter_count() for member in self._members)

    def describe(self) -> dict[str, str]:
        rows = [member.describe() for member in self._members]
        return {name: "\n".join(row.get(name, "") for row in rows) for name in rows[0]}
