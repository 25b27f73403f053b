"""A timm model as a backbone, by timm's own interface wherever that tells enough."""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn

from kdforge import UserError
from kdforge_plugins.vision.images.input_spec import TIMM_CROP_MODES
from kdforge_plugins.vision.models import tracing
from kdforge_plugins.vision.models.backbone import Backbone

_MERGERS = ("fuse", "reparameterize", "switch_to_deploy")


@dataclass(eq=False, kw_only=True)
class TimmBackbone(Backbone):
    architecture: str
    arguments: dict[str, Any]

    def licence(self) -> str:
        return str(getattr(self.module, "pretrained_cfg", {}).get("license") or "")

    def as_map(self, tensor: Tensor) -> Tensor:
        channels_last = str(getattr(self.module, "output_fmt", "")).endswith("NHWC")
        return tracing.as_map(tensor, self.spec.size, channels_last, getattr(self.module, "num_prefix_tokens", None))

    def stage_paths(self) -> list[str]:
        """timm's list where its modules give maps, or else those that give what `forward_intermediates` does."""
        calls, _ = self.trace()
        maps = [(call.path, each) for call in calls if (each := self.as_map(call.result)).ndim == 4 and len(each) == 1]
        if self.stages and set(self.stages[-4:]) <= dict(maps).keys():
            return self.stages
        given = []
        intermediates: Any = getattr(self.module, "forward_intermediates", None)
        if intermediates and (self.stages or not self.traces_unlisted_stages):
            with torch.no_grad():
                given = intermediates(self.example(), intermediates_only=True)
        found = [next((path for path, each in maps[::-1] if torch.equal(each, wanted)), "") for wanted in given]
        if not (found and all(found)):
            return tracing.find_stages(calls, self.spec.size)
        return tracing.quarters(found) if len({each.shape[2:] for each in given}) == 1 else found

    def find_classifier(self, calls: list[tracing.Call], output: Tensor) -> tracing.Call | None:
        """Within `get_classifier`, which may give a block with a norm, or a distilled model's two heads."""
        named: Any = getattr(self.module, "get_classifier", tuple)()
        inside = {module for head in (named if isinstance(named, tuple) else [named]) for module in head.modules()}
        own = [call for call in calls if call.module in inside]
        return tracing.find_classifier(own, output) or tracing.find_classifier(calls, output)

    def reset_classifier(self, classes: int) -> None:
        module: Any = self.module
        # Some would drop their second head, which the saved student's architecture still has.
        takes_it = "distillation" in inspect.signature(module.reset_classifier).parameters
        module.reset_classifier(classes, **{"distillation": module.head.distillation} if takes_it else {})

    def merge_branches(self, keep: str) -> None:
        """Only if the outputs stay the same: timm's merging goes by sizes that pruning may have changed."""
        apart = {name: child for name, child in self.module.named_children() if name != keep.partition(".")[0]}
        if not any(hasattr(inner, way) for child in apart.values() for inner in child.modules() for way in _MERGERS):
            return
        before = self.trace()[1]
        with suppress(AssertionError, RuntimeError, UserError):
            for name, child in reparameterize_model(nn.ModuleDict(apart)).named_children():
                self.module.set_submodule(name, child)
            if (self.trace()[1] - before).norm() <= 1e-4 * before.norm():
                return
        for name, child in apart.items():
            self.module.set_submodule(name, child)

    def write(self, folder: Path, classes: list[str]) -> dict[str, Any]:
        super().write(folder, classes)
        spec, module = self.spec, self.module
        own: dict[str, Any] = module.pretrained_cfg  # type: ignore[assignment]
        return {
            "architecture": self.architecture,
            "num_classes": max(len(classes), 1),
            "label_names": classes,
            "model_args": self.arguments,
            "pretrained_cfg": {
                key: own[key] for key in ("fixed_input_size", "first_conv", "classifier", "license") if key in own
            }
            | {
                "input_size": [spec.channels, *spec.size],
                "interpolation": spec.interpolation,
                "mean": spec.mean,
                "std": spec.std,
                "crop_pct": spec.crop_pct,
                "crop_mode": TIMM_CROP_MODES[spec.fit],
            },
        }
