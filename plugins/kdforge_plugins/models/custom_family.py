"""The user's own image classifier."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from torch import nn

from kdforge import ModelContext, UserError
from kdforge_plugins.images.form import ImageForm
from kdforge_plugins.models import anatomy
from kdforge_plugins.models.network import Family, Network
from kdforge_plugins.models.own_module import OwnModule
from kdforge_plugins.models.student import ImageStudent
from kdforge_plugins.models.teacher import ImageTeacher
from kdforge_plugins.models.weights import load_strictly


@dataclass(eq=False, repr=False, kw_only=True)
class Custom(OwnModule, Family):
    factory: Annotated[
        str, "a function or class in it that gives an `nn.Module`; it is passed `num_classes` if it takes that"
    ]
    stages: Annotated[
        tuple[str, ...], Field(max_length=4), "module paths that end with `stage4`; unset: found by tracing"
    ] = ()
    part: Annotated[
        str | int | None, "if it returns several things, the key or the place of its logits or features; unset: found"
    ] = None

    def create(self, classes: int, saved: Path | None) -> Network:
        module = self.module(num_classes=classes)
        # The factory may load weights of its own, so the model counts as trained.
        form = self.form_from(ImageForm(size=(224, 224)))
        network = Network(module, self.factory, form, trained=True, stages=list(self.stages))
        network.takes_channels_last = network.runs_channels_last()
        return network

    def build(self, context: ModelContext) -> Network:
        """A module that ends in features is given a classifier."""
        classes, saved = len(context.classes), context.saved
        network = self.create(max(classes, 1), saved)
        network.output = self._output_of(network)
        calls, output = network.trace()
        if anatomy.find_classifier(calls, output):
            if self.weights and not saved:
                network.load_checkpoint(self.state_for(network.module, context), self.weights)
            if saved:
                network.reset_classifier(max(classes, 1))
            return network
        if output.ndim not in (2, 4):
            raise UserError(f"should return logits, features or a map, not the shape {tuple(output.shape)}.", "factory")
        if self.weights and not saved:
            load_strictly(network.module, self.state_for(network.module, context), self.weights)
        pool = nn.AdaptiveAvgPool2d(1) if output.ndim == 4 else nn.Identity()
        classifier = nn.Linear(output.shape[1], max(classes, 1))
        network.module = nn.Sequential(
            OrderedDict(
                backbone=network.module,
                part=_Part(network.output),
                pool=pool,
                flatten=nn.Flatten(),
                classifier=classifier,
            )
        )
        network.stages, network.has_head = [f"backbone.{path}" for path in network.stages], False
        network.output = None
        return network

    def _output_of(self, network: Network) -> str | int | None:
        """The one that the user names, or else "logits", the first that a classifier made, or the only one."""
        results: list[Any] = []
        with network.module.register_forward_hook(lambda module, given, result: results.append(result)):
            calls, _ = network.trace()
        if not (parts := anatomy.parts_of(results[0])):
            return None
        classified = (key for key, part in parts.items() if anatomy.find_classifier(calls, part))
        usual = [self.part] if self.part is not None else ["logits", *classified, "pooler_output"]
        if (key := next((key for key in usual if key in parts), None)) is not None:
            return key
        if self.part is None and len(parts) == 1:
            return next(iter(parts))
        shapes = ", ".join(f"{key!r} is {tuple(part.shape[1:])}" for key, part in parts.items())
        raise UserError(f"should name one of the things that {self.factory} returns: {shapes}.", "part")


class _Part(nn.Module):
    def __init__(self, key: str | int | None) -> None:
        super().__init__()
        self.key = key

    def forward(self, result: Any) -> Any:
        return anatomy.part_of(result, self.key)


@dataclass(eq=False, repr=False)
class CustomTeacher(Custom, ImageTeacher):
    """Your own `nn.Module`. Its input is 224 px with ImageNet's mean and deviation, unless you say otherwise."""


@dataclass(eq=False, repr=False)
class CustomStudent(Custom, ImageStudent):
    """Your own `nn.Module`. Its source is saved with it."""
