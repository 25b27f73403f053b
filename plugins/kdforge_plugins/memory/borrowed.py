"""A user's own module, read where it stands: nothing in it is copied, replaced or laid out anew."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import nn

from kdforge import Model, Outputs, suggest
from kdforge_plugins.memory.tensors import TensorBackbone, picture_spec
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models import tracing
from kdforge_plugins.vision.models.backbone import Backbone
from kdforge_plugins.vision.models.taps import Taps
from kdforge_plugins.vision.models.timm_backbone import TimmBackbone
from kdforge_plugins.vision.models.timm_family import listed_stages, namings_in, spec_in


def backbone_of(module: Any, inputs: Any, spec: ImageSpec | None = None) -> Backbone:
    """For a batch of `inputs`, or else for images as `spec` says. The module counts as trained."""
    own, name = getattr(module, "pretrained_cfg", None), getattr(module, "name_or_path", "") or type(module).__name__
    spec = spec or picture_spec(inputs)
    if own and "architecture" in own and spec and not isinstance(inputs, Mapping):
        if inputs is not None and spec_in(own).channels == spec.channels:  # most likely prepared as its weights expect
            spec = replace(spec_in(own), size=spec.size)
        name = ".".join(filter(None, (own["architecture"], own.get("tag"))))
        arguments: dict[str, Any] = {"in_chans": spec.channels} if spec.channels != 3 else {}
        arguments |= {"img_size": spec.size} if own.get("fixed_input_size") else {}
        namings = namings_in(own, name) if getattr(module, "num_classes", 0) == own.get("num_classes") else []
        return TimmBackbone(
            module,
            name,
            spec,
            namings,
            True,
            listed_stages(module),
            architecture=own["architecture"],
            arguments=arguments,
        )
    backbone = (
        Backbone(module, name, spec, trained=True)
        if spec and inputs is None
        else TensorBackbone(module, name, spec or ImageSpec(size=(1, 1)), trained=True, inputs=inputs)
    )
    backbone.takes_channels_last = False
    return backbone


class Borrowed(Model):
    """Any module. What it returns is the `prediction`, and also the `logits` if that is (B, C).

    The embedding is what its last linear layer takes, or else what it returns, pooled.
    """

    def __init__(self, module: nn.Module, example: Any) -> None:
        super().__init__()
        self.net, self._backbone, self._taps = module, backbone_of(module, example), Taps()
        self.name = self._backbone.name
        self._backbone.find_output()
        calls, output = self._backbone.trace()
        classifier = self._backbone.find_classifier(calls, output)
        self._embedding_path = classifier and tracing.find_embedding(calls, classifier)
        is_squashed = (
            classifier and tracing.ends_in(classifier, output) and not output.equal(classifier.result.flatten(1))
        )
        self._logits_path = classifier.path if classifier and is_squashed else None  # from before a last softmax

    @cached_property
    def _stages(self) -> dict[str, str]:
        return tracing.stage_names(self._backbone.stage_paths())

    def forward(self, inputs: Any, wanted: Collection[str]) -> Outputs:
        names = [key.removeprefix("features.") for key in wanted if key.startswith("features.")]
        given = {name: self._stages.get(name, name) for name in names}
        given |= {"<logits>": self._logits_path} if self._logits_path else {}
        taken = {"<embedding>": self._embedding_path} if self._embedding_path and "embedding" in wanted else {}
        output, seen = self._taps.run(self.net, lambda: self._backbone.run(inputs), taken, given)
        parts = {f"features.{name}": self._backbone.as_map(seen[name]) for name in names if name in seen}
        parts["prediction"] = output
        if output.ndim == 2:
            parts["logits"] = seen.get("<logits>", output).flatten(1)
        if "embedding" in wanted:
            parts["embedding"] = tracing.pooled(seen.get("<embedding>", output))
        if "mask" in wanted and isinstance(inputs, Mapping) and "attention_mask" in inputs:
            parts["mask"] = inputs["attention_mask"].bool()
        return Outputs.of(parts)

    def why_missing(self, key: str) -> str:
        if not key.startswith("features."):
            return "It returns no (batch, classes) tensor." * (key == "logits")
        paths = [*self._stages, *(path for path, _ in self.net.named_modules() if path)]
        hint = suggest(key.removeprefix("features."), paths)
        return f"Name {', '.join([*self._stages, 'a module by its path'])}. {hint}"
