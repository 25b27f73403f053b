"""The report's panels for several labels and for numbers: results by column, and the student's worst samples."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kdforge import Dataset, Outputs, Panel, Reporter, Targets, chart
from kdforge_plugins.classify.report import SHOWN, Showing
from kdforge_plugins.evaluators.multilabel import average_precisions, f1_by_label
from kdforge_plugins.evaluators.regression import absolute_errors, r2s
from kdforge_plugins.tables.rows import some

_MOST_CHARTS, _MOST_DOTS = 9, 3000

Seen = dict[str, np.ndarray]
"""The "label" of the labelled samples, and each model's logits for them."""


class _ValueReport(Reporter):
    def __init__(self, data: Dataset, showing: Showing) -> None:
        self._data, self._showing = data, showing
        self._batches: dict[str, list[Tensor]] = {}

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        for role, part in (("label", targets.truth), ("teacher", teacher.logits), ("student", student.logits)):
            if part is not None:
                self._batches.setdefault(role, []).append(part.cpu())

    def panels(self) -> list[Panel]:
        every = {role: torch.cat(parts).double().numpy() for role, parts in self._batches.items()}
        if not len(rows := np.flatnonzero(~np.isnan(every["label"]).all(1))):
            return []
        seen = {role: values[rows] for role, values in every.items()}
        errors = self._errors(seen)
        worst = [at for at in np.argsort(-errors, kind="stable")[:SHOWN] if errors[at]]
        answers = {int(rows[at]): {role: self._shown(role, seen[role][at]) for role in seen} for at in worst}
        panels = [self._by_column(seen), self._showing(Panel(title="The student's worst samples"), answers)]
        return [panel for panel in panels if panel.rows or panel.pictures]

    def _by_column(self, seen: Seen) -> Panel:
        raise NotImplementedError

    def _errors(self, seen: Seen) -> np.ndarray:
        """How far off the student is on each sample."""
        raise NotImplementedError

    def _shown(self, role: str, values: np.ndarray) -> str:
        raise NotImplementedError


class LabelsReport(_ValueReport):
    @property
    def _cuts(self) -> np.ndarray:
        """The student's thresholds, as logits."""
        return torch.tensor(self._data.facts["thresholds"]).logit().numpy()

    def _by_column(self, seen: Seen) -> Panel:
        has, roles = seen["label"] > 0.5, [role for role in ("student", "teacher") if role in seen]
        columns = [average_precisions(seen[role], has) for role in roles]
        columns += [f1_by_label(seen["student"] >= self._cuts, has), self._data.facts["thresholds"]]
        rows = [
            [self._data.classes[at], f"{has[:, at].sum():,}", *(f"{column[at]:.1%}" for column in columns)]
            for at in np.argsort(columns[0], kind="stable")
            if has[:, at].any()
        ]
        header = ["Label", "Samples", *(f"{role.title()}'s AP" for role in roles), "Student's F1", "Threshold"]
        text = "The student's worst first. Its thresholds were fitted on withheld training samples."
        return Panel(title="Results by label", text=text, header=header, rows=rows)

    def _errors(self, seen: Seen) -> np.ndarray:
        margins = seen["student"] - self._cuts
        return (np.abs(margins) * ((margins >= 0) != (seen["label"] > 0.5))).sum(1)

    def _shown(self, role: str, values: np.ndarray) -> str:
        is_given = values >= {"label": 0.5, "teacher": 0, "student": self._cuts}[role]
        return some((self._data.classes[at] for at in np.argsort(-values, kind="stable") if is_given[at]), 5) or "none"


class NumbersReport(_ValueReport):
    def _by_column(self, seen: Seen) -> Panel:
        names, roles = self._data.classes, [role for role in ("student", "teacher") if role in seen]
        columns = {
            f"{role.title()}'s {name}": measure(seen[role], seen["label"])
            for name, measure in (("MAE", absolute_errors), ("R²", r2s))
            for role in roles
        }
        rows = [[name, *(f"{column[at]:.4g}" for column in columns.values())] for at, name in enumerate(names)]
        pictures = [chart(name, partial(_scatter, seen, at), 1) for at, name in enumerate(names[:_MOST_CHARTS])]
        return Panel(title="Results by column", header=["Column", *columns], rows=rows, pictures=pictures)

    def _errors(self, seen: Seen) -> np.ndarray:
        return np.nanmean(np.abs(seen["student"] - seen["label"]) / self._data.facts["scales"], 1)

    def _shown(self, role: str, values: np.ndarray) -> str:
        return some((f"{value:.4g}" for value in values), 5)


def _scatter(seen: Seen, column: int, area: Any) -> None:
    true, given = (seen[role][:: -(-len(seen[role]) // _MOST_DOTS), column] for role in ("label", "student"))
    area.plot(true, given, ".", markersize=4, markeredgewidth=0, alpha=0.5)
    area.axline((given.mean(),) * 2, slope=1, color="black", linewidth=0.6)
    area.set(xlabel="label", ylabel="student")
