"""What fitting a teacher and calibrating a student need of a model that ends in classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kdforge import Facts, ModelContext, Split, Student
from kdforge_plugins.classify.kinds import fit_head, kind_in, labels_at

NEW = -1
"""Among a classifier's rows for some classes, stands for a class that it has none for."""


class Classifier(Student):
    """`namings` are the known names of its outputs. `trained` and `has_head` tell of the weights that it began with.

    Where the labels are no single class, its last layer learns standard values, and units turn them into the logits.
    A saved model has the units folded into that layer.
    """

    namings: list[list[str]]
    trained: bool
    has_head: bool
    label_kind = "class"
    _unit_offsets: Any
    _unit_scales: Any

    def __init__(self) -> None:
        super().__init__()
        for name in ("_unit_offsets", "_unit_scales"):
            self.register_buffer(name, None, persistent=False)

    @property
    def classifier(self) -> Any:
        """The last layer, whose `weight` has a row for each class."""
        raise NotImplementedError

    def set_classes(self, classes: list[str], rows: list[int] | None = None) -> None:
        """A new classifier, which starts from these `rows` of the old one if any are given."""
        raise NotImplementedError

    @torch.no_grad()
    def aim_at(self, context: ModelContext, rows: list[int] | None) -> None:
        """Give it the data's classes and units. The `rows` that it keeps go on giving what they gave."""
        if not context.saved:
            self._fold_units()
            self.set_classes(context.classes, rows)
        self.set_units(context.facts)
        if rows and self._unit_scales is not None:
            self.unfold_units()
            for parameter in self.classifier.parameters():
                parameter[torch.tensor(rows) == NEW] = 0

    def set_units(self, facts: Facts) -> None:
        self._unit_offsets = self._unit_scales = None
        vars(self).pop("label_kind", None)
        if "offsets" in facts:
            weight, bias = self.classifier.weight, self.classifier.bias
            self._unit_scales = weight.new_tensor(facts["scales"])
            self._unit_offsets = weight.new_tensor(facts["offsets"]) * (bias is not None)
            self.label_kind, self.unrounded = kind_in(facts), ("logits",)

    def in_units(self, logits: Tensor) -> Tensor:
        return logits if self._unit_scales is None else logits.float() * self._unit_scales + self._unit_offsets

    @contextmanager
    def units_folded(self) -> Iterator[None]:
        """For a while, the last layer gives the logits by itself."""
        before = [parameter.detach().clone() for parameter in self.classifier.parameters()]
        self._fold_units()
        try:
            yield
        finally:
            for parameter, value in zip(self.classifier.parameters(), before, strict=True):
                parameter.detach().copy_(value)

    def _fold_units(self) -> None:
        if self._unit_scales is not None:
            self._rescale(self._unit_scales, self._unit_offsets)

    def unfold_units(self) -> None:
        if self._unit_scales is not None:
            self._rescale(1 / self._unit_scales, -self._unit_offsets / self._unit_scales)

    @torch.no_grad()
    def _rescale(self, scales: Tensor, offsets: Tensor) -> None:
        weight, bias = self.classifier.weight, self.classifier.bias
        weight.copy_(weight * scales.view(-1, *[1] * (weight.ndim - 1)))
        if bias is not None:
            bias.copy_(bias * scales + offsets)

    @torch.no_grad()
    def take_rows(self, old: Any, rows: list[int]) -> None:
        """A `NEW` row starts as the mean of the others, which outbids none of their answers."""
        is_new = torch.tensor(rows) == NEW
        for name, parameter in self.classifier.named_parameters():
            kept = getattr(old, name)
            parameter.zero_() if kept is None else parameter.copy_(kept[rows])
            parameter[is_new] = parameter[~is_new].mean(0)

    def fit_classifier(self, features: Tensor, split: Split, rows: np.ndarray) -> None:
        """As a probe on what it takes in. It must have a bias."""
        weight = self.classifier.weight
        labels = labels_at(split, rows).to(weight.device)
        probe = fit_head(self.label_kind, features.to(weight.device), labels, len(weight))
        self.classifier.load_state_dict({"weight": probe["weight"].view_as(weight), "bias": probe["bias"]})
        self.unfold_units()

    def scale_logits(self, factor: float) -> None:
        """In the classifier's own weights, so that it holds wherever they go."""
        with torch.no_grad():
            for parameter in self.classifier.parameters():
                parameter *= factor


def cast_weights(module: nn.Module, dtype: torch.dtype) -> None:
    """Autocast would cast these again for every chunk: it keeps its casts only for weights that are being trained."""
    for layer in module.modules():
        if type(layer) in (nn.Conv2d, nn.Linear):
            layer.to(dtype)
