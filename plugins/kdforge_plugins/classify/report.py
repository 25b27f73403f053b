"""The report's panels for classification: results by class, confusions, and the samples that the models disagree on."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kdforge import Dataset, Outputs, Panel, Reporter, Targets

_CONFUSIONS, SHOWN = 15, 21

Answers = dict[int, dict[str, str]]
"""For some validation rows, the class that the label and each model give."""

Showing = Callable[[Panel, Answers], Panel]


class ClassReport(Reporter):
    def __init__(self, data: Dataset, showing: Showing) -> None:
        self._data, self._showing = data, showing
        self._batches: dict[str, list[Tensor]] = {}

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        columns = {"label": targets.labels}
        for role, logits in (("student", student.logits), ("teacher", teacher.logits)):
            if logits is not None:
                columns[f"{role} confidence"], columns[role] = logits.softmax(1).max(1)
        for name, column in columns.items():
            self._batches.setdefault(name, []).append(column)

    def panels(self) -> list[Panel]:
        seen = {name: torch.cat(batches).cpu().numpy() for name, batches in self._batches.items()}
        if "student" not in seen:
            return []
        panels = [self._by_class(seen), self._confusions(seen), self._disagreements(seen)]
        return [panel for panel in panels if panel.rows or panel.pictures]

    def _by_class(self, seen: dict[str, np.ndarray]) -> Panel:
        labelled = seen["label"] >= 0
        labels, roles = seen["label"][labelled], [role for role in ("student", "teacher") if role in seen]
        counts = np.bincount(labels)
        right = [np.bincount(labels, seen[role][labelled] == labels) / counts.clip(min=1) for role in roles]
        rows = [
            [self._data.classes[number], f"{counts[number]:,}", *(f"{share[number]:.1%}" for share in right)]
            for number in np.argsort(right[0], kind="stable")
            if counts[number]
        ]
        header = ["Class", "Samples", *map(str.title, roles)]
        return Panel(
            title="Results by class", text="Accuracy, with the student's worst first.", header=header, rows=rows
        )

    def _confusions(self, seen: dict[str, np.ndarray]) -> Panel:
        def pairs(role: str) -> Counter[tuple[int, int]]:
            wrong = (seen["label"] >= 0) & (seen[role] != seen["label"])
            return Counter(zip(seen["label"][wrong].tolist(), seen[role][wrong].tolist(), strict=True))

        counts = {role: pairs(role) for role in ("student", "teacher") if role in seen}
        rows = [
            [*(self._data.classes[number] for number in pair), *(f"{each[pair]:,}" for each in counts.values())]
            for pair, _ in counts["student"].most_common(_CONFUSIONS)
        ]
        header = ["Class", "Taken for", *(f"By the {role}" for role in counts)]
        return Panel(title="Worst confusions", header=header, rows=rows)

    def _disagreements(self, seen: dict[str, np.ndarray]) -> Panel:
        other = "teacher" if "teacher" in seen else "label"
        sureness = np.minimum(seen["student confidence"], seen.get("teacher confidence", 1))
        rows = np.flatnonzero((seen["student"] != seen[other]) & (seen[other] >= 0))
        surest = rows[np.argsort(-sureness[rows], kind="stable")[:SHOWN]]
        roles = [role for role in ("label", "teacher", "student") if role in seen]
        answers: Answers = {
            row: {role: self._data.classes[seen[role][row]] if seen[role][row] >= 0 else "" for role in roles}
            for row in surest.tolist()
        }
        text = f"They differ on {len(rows):,} of {len(sureness):,} samples. The surest of those come first."
        return self._showing(Panel(title=f"Where the student and the {other} disagree", text=text), answers)
