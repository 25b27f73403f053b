"""The report's panels for classification: results by class, confusions, and the samples that the models disagree on."""

import io
from collections import Counter
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from kdforge import Dataset, Outputs, Panel, Picture, Reporter, Targets
from kdforge_plugins.images.split import ImageSplit

_CONFUSIONS, _SHOWN, _SIDE, _CHARACTERS = 15, 21, 120, 300

Answers = dict[int, dict[str, str]]
"""For some validation rows, the class that the label and each model give."""


class ClassReport(Reporter):
    def __init__(self, data: Dataset) -> None:
        self._data = data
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
        surest = rows[np.argsort(-sureness[rows], kind="stable")[:_SHOWN]]
        roles = [role for role in ("label", "teacher", "student") if role in seen]
        answers: Answers = {
            row: {role: self._data.classes[seen[role][row]] if seen[role][row] >= 0 else "" for role in roles}
            for row in surest.tolist()
        }
        text = f"They differ on {len(rows):,} of {len(sureness):,} samples. The surest of those come first."
        return self.showing(Panel(title=f"Where the student and the {other} disagree", text=text), answers)

    def showing(self, panel: Panel, answers: Answers) -> Panel:
        raise NotImplementedError


class ImageReport(ClassReport):
    def showing(self, panel: Panel, answers: Answers) -> Panel:
        pictures, split = [], self._data.val
        for row, named in answers.items() if isinstance(split, ImageSplit) else ():
            source, encoded = split.sources[row], io.BytesIO()  # type: ignore[attr-defined]
            ImageOps.pad(source.image(_SIDE), (_SIDE, _SIDE), Image.Resampling.BICUBIC, "white").save(
                encoded, "JPEG", quality=88
            )
            lines = [*(f"{role}: {name}" for role, name in named.items() if name), PurePath(source.name).name]
            pictures.append(Picture(encoded.getvalue(), "\n".join(lines), "jpeg", _SIDE))
        return replace(panel, pictures=pictures, holds="images")


class TextReport(ClassReport):
    def showing(self, panel: Panel, answers: Answers) -> Panel:
        split: Any = self._data.val
        rows = [[split.sources[row].shown[:_CHARACTERS], *named.values()] for row, named in answers.items()]
        return replace(
            panel, header=["Text", *map(str.title, next(iter(answers.values()), ()))], rows=rows, holds="texts"
        )
