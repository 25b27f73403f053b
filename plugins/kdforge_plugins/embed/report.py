"""Queries beside both models' neighbours."""

from collections.abc import Callable

import torch

from kdforge import Outputs, Panel, Reporter, Targets
from kdforge_plugins.evaluators.embedded import Embedded, shared_share

_QUERIES, _NEIGHBOURS = 8, 5

type Found = dict[int, dict[str, list[int]]]
"""For each query's row, each model's nearest rows."""


class NeighbourReport(Reporter):
    def __init__(self, showing: Callable[[Panel, Found], Panel]) -> None:
        self._showing, self._seen = showing, Embedded()

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._seen.update(student, teacher, targets)

    def panels(self) -> list[Panel]:
        seen = self._seen
        roles: list[str] = [role for role in ("teacher", "student") if role in self._seen.vectors]
        if "student" not in roles or len(seen.distinct) < 2:
            return []
        found = {role: seen.neighbours(role) for role in roles}
        queries = found["student"][0]
        order = shared_share(found["student"][1], found[roles[0]][1]).argsort(stable=True, descending=True)
        shown = order[torch.linspace(0, len(order) - 1, min(_QUERIES, len(order))).long()].tolist()
        rows = {int(queries[at]): {role: found[role][1][at, :_NEIGHBOURS].tolist() for role in roles} for at in shown}
        text = "Validation samples, each with its nearest others by cosine."
        text += " They run evenly from where the models agree most to where they agree least." * (len(roles) > 1)
        return [self._showing(Panel(title="Neighbours", text=text), rows)]
