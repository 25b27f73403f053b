"""Shows whether the student places samples as the teacher does."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge.api.data import Split
from kdforge.api.outputs import Outputs, Targets
from kdforge.api.panel import Panel, Reporter
from kdforge.artifacts.report.charts import STUDENT, chart

_SAMPLES, _GROUPS = 300, 10


class Geometry(Reporter):
    """Keeps a few hundred embeddings, from few enough labels that each has neighbours."""

    def __init__(self, split: Split) -> None:
        given = split.targets(np.arange(len(split)), 0).labels
        labels = np.zeros(len(split), int) if given is None else given.numpy()
        groups, counts = np.unique(labels, return_counts=True)
        shuffled = np.random.default_rng(0).permutation(len(groups))
        taken = groups[shuffled[: max(_GROUPS, int(np.searchsorted(counts[shuffled].cumsum(), _SAMPLES)))]]
        rows = np.flatnonzero(np.isin(labels, taken))
        self._rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _SAMPLES)).astype(int)]
        self._groups = np.unique(labels[self._rows], return_inverse=True)[1]
        self._kept: dict[str, list[Tensor]] = {}
        self._seen = 0

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        sides = {"Teacher": teacher.embedding, "Student": student.embedding}
        embeddings = {name: part for name, part in sides.items() if part is not None}
        count = max(map(len, embeddings.values()), default=0)
        rows = self._rows[(self._rows >= self._seen) & (self._rows < self._seen + count)] - self._seen
        for name, part in embeddings.items():
            self._kept.setdefault(name, []).append(part[rows].flatten(1).cpu())
        self._seen += count

    def panels(self) -> list[Panel]:
        order = np.argsort(self._groups, kind="stable")
        if not self._kept or len(order) < 3:
            return []
        points = {name: torch.cat(parts)[order].double().nan_to_num() for name, parts in self._kept.items()}
        groups = self._groups[order]
        which = f"{len(order)} validation samples" + (f" with {groups[-1] + 1} labels" if groups[-1] else "")
        planes = {name: _plane(side) for name, side in points.items()}
        panels = []
        if len(points) == 2:
            panels.append(_distance_panel(points, which))
            left, _, right = torch.linalg.svd(planes["Student"].T @ planes["Teacher"])
            planes["Student"] = planes["Student"] @ left @ right  # turned to face the same way
        views = [chart(name, partial(_scatter, plane, groups), 1, axes=False) for name, plane in planes.items()]
        text = f"The first two principal components of {which}, coloured by label."
        return [*panels, Panel(title="Embeddings in two dimensions", text=text, pictures=views)]


def _distance_panel(points: dict[str, Tensor], which: str) -> Panel:
    distances = {name: torch.cdist(side, side) for name, side in points.items()}
    pairs = torch.ones_like(distances["Student"], dtype=torch.bool).triu(1)
    distances = {name: each / each[pairs].mean().clamp(min=1e-30) for name, each in distances.items()}
    teacher, student = (each[pairs].numpy() for each in distances.values())
    low, high = np.quantile(np.concatenate([teacher, student]), [0.005, 0.995])

    def matrix(each: Tensor, area: Any) -> None:
        area.imshow(each.numpy(), vmin=low, vmax=high, cmap="magma", interpolation="nearest")

    def scatter(area: Any) -> None:
        some = slice(None, None, max(1, len(student) // 6000))
        area.plot(teacher[some], student[some], ".", markersize=2, markeredgewidth=0, alpha=0.4, color=STUDENT)
        area.axline((1, 1), slope=1, color="black", linewidth=0.6)
        area.set(xlabel="teacher's distance", ylabel="student's distance")

    pictures = [chart(name, partial(matrix, each), 1, axes=False) for name, each in distances.items()]
    text = f"Between {which}, sorted by label, as multiples of each model's mean distance. Dark is near."
    return Panel(title="Distances", text=text, pictures=[*pictures, chart("A dot for each pair", scatter, 1)])


def _plane(points: Tensor) -> Tensor:
    left, spread, _ = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    return torch.nn.functional.pad(left * spread, (0, 1))[:, :2]


def _scatter(plane: Tensor, groups: np.ndarray, area: Any) -> None:
    area.scatter(*plane.T.numpy(), c=groups % 10, cmap="tab10", vmin=0, vmax=9, s=9, linewidths=0)
