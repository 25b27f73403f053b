"""What fitting a teacher and calibrating a student need of a model that ends in classes."""

from typing import Any

import torch
from torch import Tensor, nn

from kdforge import Student
from kdforge_plugins.classify.probe import fit_probe

NEW = -1
"""Among a classifier's rows for some classes, stands for a class that it has none for."""


class Classifier(Student):
    """`namings` are the known names of its outputs. `trained` and `has_head` tell of the weights that it began with."""

    namings: list[list[str]]
    trained: bool
    has_head: bool

    @property
    def classifier(self) -> Any:
        """The last layer, whose `weight` has a row for each class."""
        raise NotImplementedError

    def set_classes(self, classes: list[str], rows: list[int] | None = None) -> None:
        """A new classifier, which starts from these `rows` of the old one if any are given."""
        raise NotImplementedError

    @torch.no_grad()
    def take_rows(self, old: Any, rows: list[int]) -> None:
        """A `NEW` row starts as the mean of the others, which outbids none of their answers."""
        is_new = torch.tensor(rows) == NEW
        for name, parameter in self.classifier.named_parameters():
            kept = getattr(old, name)
            parameter.zero_() if kept is None else parameter.copy_(kept[rows])
            parameter[is_new] = parameter[~is_new].mean(0)

    def fit_classifier(self, features: Tensor, labels: Tensor) -> None:
        """As a probe on what it takes in. It must have a bias."""
        weight = self.classifier.weight
        probe = fit_probe(features.to(weight.device), labels.to(weight.device), len(weight))
        self.classifier.load_state_dict({"weight": probe["weight"].view_as(weight), "bias": probe["bias"]})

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
