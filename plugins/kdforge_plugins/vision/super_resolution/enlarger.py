"""A super-resolution network as the core sees it: bytes in; the prediction and its stages out."""

import copy
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from kdforge import Outputs, Student, UserError
from kdforge_plugins.vision.super_resolution.pixels import EnlargerSpec, as_floats

_PIECE = 384  # pixels a side


@dataclass(frozen=True)
class Backbone:
    """`module` takes and gives RGB from 0 to `white`. An output pixel depends on input up to `reach` pixels away."""

    module: nn.Module
    name: str
    scale: int
    stages: Sequence[str]
    reach: int
    white: float = 1.0
    layout: torch.memory_format = torch.contiguous_format
    capturable: bool = False


class Enlarger(Student):
    input_form: EnlargerSpec
    unrounded = ("prediction",)  # bf16 has fewer levels than the picture

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.net, self.name = backbone.module.to(memory_format=backbone.layout), backbone.name
        self.input_form, self.layout = EnlargerSpec(backbone.scale), backbone.layout
        self.stage_paths, self.reach, self.white = backbone.stages, backbone.reach, backbone.white
        self.capturable = backbone.capturable
        self._wanted: Collection[str] = ()
        self._seen: dict[str, Tensor] = {}
        for number, path in enumerate(backbone.stages, start=5 - len(backbone.stages)):
            self.net.get_submodule(path).register_forward_hook(partial(self._keep, f"stage{number}"))

    def _keep(self, name: str, module: nn.Module, given: Any, result: Tensor) -> None:
        if f"features.{name}" in self._wanted:
            self._seen[name] = result.clone()  # a later in-place step would overwrite it

    def forward(self, inputs: Tensor, wanted: Collection[str] = ()) -> Outputs:
        small, self._wanted = as_floats(inputs), wanted
        whole = self.training or max(small.shape[2:]) <= _PIECE or any("features." in key for key in wanted)
        prediction = self.enlarged(small) if whole else self._in_pieces(small)
        return Outputs(prediction=prediction, features={name: self._seen.pop(name) for name in list(self._seen)})

    def enlarged(self, small: Tensor) -> Tensor:
        large = self.net((small * self.white).contiguous(memory_format=self.layout))
        expected = (*small.shape[:2], *(side * self.input_form.scale for side in small.shape[2:]))
        if not isinstance(large, Tensor) or large.shape != expected:
            made = tuple(large.shape) if isinstance(large, Tensor) else type(large).__name__
            raise UserError(f"{self.name} should make {expected} of {tuple(small.shape)} at this scale, not {made}.")
        return large / self.white

    def _in_pieces(self, small: Tensor) -> Tensor:
        """With margins that hide the seams, so that a large photograph needs little more memory than itself."""
        scale, (height, width) = self.input_form.scale, small.shape[2:]
        large = small.new_empty(len(small), height * scale, width * scale, small.shape[1]).movedim(-1, 1)
        for top, left in product(range(0, height, _PIECE), range(0, width, _PIECE)):
            above, before = min(top, self.reach), min(left, self.reach)
            piece = small[..., top - above : top + _PIECE + self.reach, left - before : left + _PIECE + self.reach]
            inner = self.enlarged(piece)[..., above * scale :, before * scale :][
                ..., : _PIECE * scale, : _PIECE * scale
            ]
            large[..., top * scale : (top + _PIECE) * scale, left * scale : (left + _PIECE) * scale] = inner
        return large

    def why_missing(self, key: str) -> str:
        return "Name stage1 to stage4. Your own network has those that `stages` lists." if "features." in key else ""

    def module_at(self, path: str) -> nn.Module:
        return self.net.get_submodule(path)

    def exportable(self, wanted: Sequence[str]) -> nn.Module:
        if "embedding" in wanted:
            raise UserError(f"{self.name} gives no embedding.")
        return _Exportable(self).eval()

    def save(self, folder: Path) -> None:
        state = {name: t.clone(memory_format=torch.contiguous_format) for name, t in self.net.state_dict().items()}
        save_file(state, folder / "model.safetensors")
        config = {"model": self.name, "scale": self.input_form.scale, "white": self.white}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def load(self, folder: Path) -> None:
        self.net.load_state_dict(load_file(folder / "model.safetensors"))


class _Exportable(nn.Module):
    def __init__(self, model: Enlarger) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).cpu().to(memory_format=torch.contiguous_format).requires_grad_(False)
        self.model.layout, self.model._wanted = torch.contiguous_format, ()

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (self.model.enlarged(pixels),)
