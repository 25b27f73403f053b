from collections import defaultdict

import torch
from torch import Tensor

from kdforge import Evaluator, Outputs, Targets, UserError


def classes_in(targets: Targets) -> Tensor:
    if targets.labels is None:
        raise UserError("is for one class a sample.")
    return targets.labels


class EachModel(Evaluator):
    """Keeps something of every sample for the student and for the teacher, and measures each against the labels."""

    def __init__(self) -> None:
        self._kept: dict[str, list[Tensor]] = defaultdict(list)
        self._labels: list[Tensor] = []
        self._labelled: list[Tensor] = []

    def keep(self, outputs: Outputs) -> Tensor | None:
        """A row for each sample, or None for a model that lacks what is measured."""
        raise NotImplementedError

    def labels_in(self, targets: Targets) -> Tensor:
        return classes_in(targets)

    def measure(self, kept: Tensor, labels: Tensor) -> dict[str, float]:
        """From the labelled samples, of which there are two or more."""
        raise NotImplementedError

    def update(self, student: Outputs, teacher: Outputs, targets: Targets) -> None:
        self._labels.append(self.labels_in(targets))
        self._labelled.append(targets.labelled)
        for role, outputs in (("student", student), ("teacher", teacher)):
            if (kept := self.keep(outputs)) is not None:
                self._kept[role].append(kept)

    def gathered(self) -> tuple[dict[str, Tensor], Tensor]:
        """What was kept of each model, and the labels."""
        return {role: torch.cat(parts) for role, parts in self._kept.items()}, torch.cat(self._labels)

    def compute(self) -> dict[str, float]:
        kept, labels = self.gathered()
        labelled = torch.cat(self._labelled)
        return {
            f"{role}.{name}": value
            for role in (kept if labelled.sum() > 1 else ())
            for name, value in self.measure(kept[role][labelled], labels[labelled]).items()
        }


class OnValues(EachModel):
    """Measures logits against several labels or numbers, (N, C), in which NaN is unknown."""

    def keep(self, outputs: Outputs) -> Tensor | None:
        return outputs.logits

    def labels_in(self, targets: Targets) -> Tensor:
        if targets.labels is not None:
            raise UserError('needs data.labels = "several" or "numbers".')
        return targets.truth
