"""A transformers sequence classifier as the core sees it: tokens in; logits, the embedding and any layer out."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kdforge import Facts, Outputs, Split, licence_of
from kdforge_plugins.classify.classifier import Classifier, cast_weights
from kdforge_plugins.classify.sampling import outputs_on
from kdforge_plugins.loading.hub import read_classifier, save_classifier
from kdforge_plugins.text.lengths import Tokens, by_length
from kdforge_plugins.text.split import TextSpec

_PROBLEM_TYPES = {
    "class": "single_label_classification",
    "several": "multi_label_classification",
    "numbers": "regression",
}


class TextModel(Classifier):
    """The embedding is the mean of the last layer over the real tokens. Features are (B, max_length, width), and zero
    where there is padding: "layer0" is what enters the first layer, and the stages end each quarter of the layers."""

    version = 1
    input_form: TextSpec

    def __init__(self, net: Any, tokenizer: Any, spec: TextSpec, name: str) -> None:
        super().__init__()
        self.net, self._tokenizer, self.input_form, self.name = net, tokenizer, spec, name
        self.classes: list[str] | None = None
        self.settings = net.config.to_json_string()  # so that the store's key covers them
        for kind in (kind for kind in ("several", "numbers") if net.config.problem_type == _PROBLEM_TYPES[kind]):
            self.label_kind = kind
        inside = set(net.base_model.modules())
        self._head_path = [path for path, m in net.named_modules() if isinstance(m, nn.Linear) and m not in inside][-1]
        depth = net.config.num_hidden_layers
        self._layers = {f"layer{number}": number for number in range(depth + 1)}
        self._layers |= {f"stage{quarter}": math.ceil(quarter * depth / 4) for quarter in range(1, 5)}

    @property
    def classifier(self) -> Any:
        return self.net.get_submodule(self._head_path)

    def set_classes(self, classes: list[str], rows: list[int] | None = None) -> None:
        old, self.classes = self.classifier, classes
        self.net.num_labels = self.net.config.num_labels = count = max(len(classes), 1)
        self.net.set_submodule(self._head_path, nn.Linear(old.in_features, count, bias=old.bias is not None))
        if rows:
            self.take_rows(old, rows)

    def set_units(self, facts: Facts) -> None:
        super().set_units(facts)
        self.net.config.problem_type = _PROBLEM_TYPES[self.label_kind] if self.classes else None

    def forward(self, inputs: Tokens, wanted: Collection[str] = ()) -> Outputs:
        mask = inputs["attention_mask"].bool()
        names = [name for name in self._layers if f"features.{name}" in wanted]
        logits, embedding, *layers = by_length(partial(self.run, names=names), inputs, self.input_form)
        outputs = Outputs(embedding=embedding, mask=mask, features=dict(zip(names, layers, strict=True)))
        return outputs if self.classes == [] else replace(outputs, logits=logits)

    def run(self, inputs: Tokens, names: Sequence[str] = ()) -> list[Tensor]:
        """The logits, the embedding, and these layers."""
        result, real = self.net(**inputs, output_hidden_states=True), inputs["attention_mask"][..., None]
        embedding = (result.hidden_states[-1].float() * real).sum(1) / real.sum(1).clamp(min=1)
        logits = result.logits if isinstance(self.classifier, nn.Identity) else self.in_units(result.logits)
        return [logits, embedding, *(result.hidden_states[self._layers[name]] * real for name in names)]

    def describe(self) -> dict[str, str]:
        return super().describe() | {"layers": str(self._layers["stage4"]), "tokens": str(self.input_form.max_length)}

    def why_missing(self, key: str) -> str:
        if key == "logits":
            return "The data has no classes."
        return f"Name stage1 to stage4, or layer0 to layer{self._layers['stage4']}." if "features." in key else ""

    def prepare_frozen(self, dtype: torch.dtype) -> None:
        cast_weights(self.net, dtype)

    def heads(self) -> list[nn.Module]:
        return [module for module in self.net.children() if module is not self.net.base_model]

    def refit_head(self, split: Split, rows: np.ndarray) -> None:
        if (head := self.classifier).bias is None:
            return
        self.net.set_submodule(self._head_path, nn.Identity())  # it reads a pooled token, and not the embedding
        try:
            (features,) = outputs_on(self, split, rows, ["logits"], head.weight.device)
        finally:
            self.net.set_submodule(self._head_path, head)
        self.fit_classifier(features, split, rows)

    def module_at(self, path: str) -> nn.Module:
        return self.net.get_submodule(path)

    def exportable(self, wanted: Sequence[str]) -> nn.Module:
        return _Exportable(copy.deepcopy(self).cpu().requires_grad_(False), wanted).eval()

    def plain(self) -> nn.Module:
        with self.units_folded():
            return copy.deepcopy(self.net)

    def licence(self) -> str:
        return licence_of(self.name)

    def save(self, folder: Path) -> None:
        with self.units_folded():
            save_classifier(self.net, folder, self.classes or [])
        self._tokenizer.model_max_length = self.input_form.max_length
        self._tokenizer.save_pretrained(folder)

    def load(self, folder: Path) -> None:
        read_classifier(self.net, folder)
        self.unfold_units()


class _Exportable(nn.Module):
    def __init__(self, model: TextModel, wanted: Sequence[str]) -> None:
        super().__init__()
        self.model, self._wanted = model, wanted

    def forward(self, ids: Tensor, mask: Tensor, segments: Tensor | None = None) -> tuple[Tensor, ...]:
        inputs = {"input_ids": ids, "attention_mask": mask} | ({} if segments is None else {"token_type_ids": segments})
        outputs = dict(zip(("logits", "embedding"), self.model.run(inputs), strict=True))
        return tuple(outputs[name] for name in self._wanted)
