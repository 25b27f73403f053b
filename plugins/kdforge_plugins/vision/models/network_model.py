"""A network as the core sees it: its own inputs in; logits, the embedding and any stage out."""

import copy
import json
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from timm.layers import BatchNormAct2d, SyncBatchNormAct
from torch import Tensor, nn

from kdforge import Facts, ModelContext, Outputs, Split, UserError, load_state, suggest
from kdforge_plugins.classify.classifier import Classifier, cast_weights
from kdforge_plugins.classify.sampling import outputs_on
from kdforge_plugins.embed.space import Encoder, Space
from kdforge_plugins.vision.models import folding, tracing
from kdforge_plugins.vision.models.backbone import Backbone, read_config
from kdforge_plugins.vision.models.convolutions import cpu_convolutions
from kdforge_plugins.vision.models.taps import Taps

_FEATURES, _MEANS = "features.", "stage_means"


class NetworkModel(Encoder, Classifier):
    """The network stays as its library made it, and hooks read what is inside.

    An embedding head lives beside the network, whose own classifier then only receives the folded weights.
    In a `space`, it is an encoder: its classifier has an output for each dimension, and gives the embedding.
    """

    version = 1
    space: Space | None = None

    def __init__(self, backbone: Backbone, classes: list[str] | None) -> None:
        """`classes` is None for a classifier that is kept as it is, and empty where there is nothing to classify."""
        super().__init__()
        self.backbone, self.net, self.name, self.classes = backbone, backbone.module, backbone.name, classes
        self.namings, self.trained, self.has_head = backbone.namings, backbone.trained, backbone.has_head
        self.capturable = backbone.capturable
        self.traces_unlisted_stages = backbone.traces_unlisted_stages  # so that the store's key covers it
        self.head: nn.Sequential | None = None
        self._taps = Taps()
        calls, output = backbone.trace()
        classifier = backbone.find_classifier(calls, output) or backbone.classifier()
        self.classifier_path, self._embedding_path = classifier.path, tracing.find_embedding(calls, classifier)
        self._ends_in_classifier = tracing.ends_in(classifier, output)
        self.lay_out()

    def lay_out(self) -> None:
        if self.backbone.takes_channels_last:
            self.to(memory_format=torch.channels_last)

    @property
    def classifier(self) -> Any:
        return self.head[1] if self.head else self.net.get_submodule(self.classifier_path)

    def set_classes(self, classes: list[str], rows: list[int] | None = None) -> None:
        old, count = self.classifier, max(len(classes), 1)
        if rows == list(range(len(old.weight))):
            self.classes = classes
            return
        before = self.net.state_dict()
        self.backbone.reset_classifier(count)
        if self.head:
            self.head[1] = nn.Linear(old.in_features, count)
            self.net.get_submodule(self.classifier_path).requires_grad_(False)
        if rows and self._ends_in_classifier:
            # A library may renew the layers under the classifier too, which its rows depend on.
            under = {key: value for key, value in before.items() if not key.startswith(f"{self.classifier_path}.")}
            load_state(self.net, under, strict=False)
            self.take_rows(old, rows)
        self.classes = classes
        self.lay_out()

    def aim_at(self, context: ModelContext, rows: list[int] | None) -> None:
        had_space, self.space = self.space, Space.of(context.facts)
        if not self.space:
            super().aim_at(context, None if had_space else rows)
            return
        learned = len(read_config(context.saved)["classes"] if context.saved else (had_space and self.classes) or [])
        width = self.space.width or learned
        if width and not self._ends_in_classifier:
            raise UserError(f"{self.name} doesn't end in a single linear layer, as an encoder's head is.", "model")
        if context.saved or not width or width != learned:
            self.set_classes(list(map(str, range(width))))
            self.has_new_head = bool(width) and not context.saved
        self.set_units({})

    @torch.no_grad()
    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        self.classifier.weight.copy_(weight.view_as(self.classifier.weight))
        if self.classifier.bias is not None:
            self.classifier.bias.copy_(bias)

    def set_units(self, facts: Facts) -> None:
        if "offsets" in facts and not self._ends_in_classifier:
            raise UserError(f"{self.name} doesn't end in a single linear layer, as these labels need.", "model")
        super().set_units(facts)

    def add_embedding_head(self, width: int, keeps_answers: bool = False) -> None:
        """With `keeps_answers`, the head starts by passing on the classifier's logits, as far as its width allows."""
        if not self._ends_in_classifier:
            raise UserError(f"{self.name} doesn't end in a single linear classifier, so it takes no head.", "embedding")
        classes, pooled = self.classifier.weight.shape[:2]
        self.classifier.requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(pooled, width), nn.Linear(width, classes))
        if keeps_answers:
            _factorise(self.net.get_submodule(self.classifier_path), *self.head)

    @cached_property
    def stage_paths(self) -> dict[str, str]:
        return tracing.stage_names(self.backbone.stage_paths())

    def forward(self, inputs: Any, wanted: Collection[str] = ()) -> Outputs:
        return self.outputs_of(inputs, wanted)

    def outputs_of(self, inputs: Any, wanted: Collection[str]) -> Outputs:
        """`inputs` are the network's own."""
        names = [key.removeprefix(_FEATURES) for key in wanted if key.startswith(_FEATURES)]
        paths = {name: self.stage_paths.get(name, name) for name in names if name != _MEANS}
        earlier = list(self.stage_paths.values())[:-1] if _MEANS in names else []  # the embedding stands for the last
        given = {"<logits>": self.classifier_path} | {path: path for path in (*paths.values(), *earlier)}
        taken = {"<embedding>": self._embedding_path}
        output, seen = self._taps.run(self.net, lambda: self.backbone.run(inputs), taken, given)
        embedding = seen["<embedding>"].mean((2, 3)) if seen["<embedding>"].ndim == 4 else seen["<embedding>"]
        logits = seen["<logits>"].flatten(1) if self._ends_in_classifier else output
        if self.head:
            embedding = self.head[0](embedding)
            logits = self.head[1](embedding)
        features = {name: self.backbone.as_map(seen[path]) for name, path in paths.items() if path in seen}
        if _MEANS in names:
            maps = (self.backbone.as_map(seen[path]) for path in earlier)
            features[_MEANS] = torch.cat([*(each.mean((2, 3)) for each in maps if each.ndim == 4), embedding], 1)
        if self.space:
            vectors = self.space.finished(logits if self.classes else embedding)
            return Outputs(embedding=vectors, features=features, extras={"pooled": embedding})
        if self.classes == []:
            return Outputs(embedding=embedding, features=features)
        return Outputs(logits=self.in_units(logits), embedding=embedding, features=features)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.net.parameters())

    def why_missing(self, key: str) -> str:
        if key == "logits":
            return "The data has no classes."
        modules = [path for path, _ in self.net.named_modules() if path]
        hint = suggest(key.removeprefix(_FEATURES), [*self.stage_paths, _MEANS, *modules])
        return (
            f"Name one of {', '.join(self.stage_paths)}, or a module's path. {hint}"
            if key.startswith(_FEATURES)
            else ""
        )

    def prepare_frozen(self, dtype: torch.dtype) -> None:
        paths = {self._embedding_path, self.classifier_path, *self._taps.watched}
        folding.fold_batch_norms(self.backbone, watched=set(map(self.net.get_submodule, paths)))
        self.lay_out()
        if self.classifier.weight.is_cpu:
            # On a CPU, fused attention with a position bias is slower than the plain products.
            folding.unfuse_attention(m for m in self.net.modules() if getattr(m, "rel_pos", None) is not None)
        cast_weights(self.net, dtype)

    def heads(self) -> list[nn.Module]:
        return [self.head or self.classifier, *self._beside().values()]

    def _beside(self) -> dict[str, nn.Module]:
        """What is learned outside the network: an embedding head, and what transforms add."""
        return {name: module for name, module in self.named_children() if module is not self.net}

    def refit_head(self, split: Split, rows: np.ndarray) -> None:
        if self._ends_in_classifier and self.classifier.bias is not None and not self.space:
            (embeddings,) = outputs_on(self, split, rows, ["embedding"], self.classifier.weight.device)
            self.fit_classifier(embeddings, split, rows)

    def scale_logits(self, factor: float) -> None:
        if not self._ends_in_classifier:
            raise UserError(f"{self.name} doesn't end in a single linear classifier, so its logits can't be scaled.")
        super().scale_logits(factor)

    def exportable(self, wanted: Sequence[str]) -> nn.Module:
        model = copy.deepcopy(self).cpu().to(memory_format=torch.contiguous_format).requires_grad_(False)
        if not self.quantised:  # whose ranges belong to the branches
            model.backbone.merge_branches(keep=self.classifier_path)
        folding.unfuse_attention(model.net.modules())  # ONNX's fused kind takes only four dimensions
        return _Exportable(model, wanted).eval()

    def plain(self) -> nn.Module:
        with self.units_folded():
            self._fold_head()
            return copy.deepcopy(self.net).to(memory_format=torch.contiguous_format).requires_grad_(True)

    def licence(self) -> str:
        return self.backbone.licence()

    def module_at(self, path: str) -> nn.Module:
        return self.net.get_submodule(path)

    def training_modules(self, device: torch.device) -> AbstractContextManager[Any]:
        return cpu_convolutions(self.net) if device.type == "cpu" else nullcontext()

    def synchronised_norm(self, module: nn.Module) -> type[nn.SyncBatchNorm] | None:
        return SyncBatchNormAct if isinstance(module, BatchNormAct2d) else super().synchronised_norm(module)

    def save(self, folder: Path) -> None:
        """`model.safetensors` is the plain network; an embedding head is folded into it, and kept in a file beside."""
        with self.units_folded():
            for name, module in self._beside().items():
                save_model(module, str(folder / f"{name}.safetensors"))
            self._fold_head()
            config = self.backbone.write(folder, self.classes or [])
        self.lay_out()
        config |= {"classes": self.classes, **self.saved_config()}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def saved_config(self) -> dict[str, Any]:
        return {}

    @torch.no_grad()
    def _fold_head(self) -> None:
        if not self.head:
            return
        head: Any = self.head
        embed, classify = copy.deepcopy(head).cpu().double()
        folded: Any = self.net.get_submodule(self.classifier_path)
        folded.weight.copy_((classify.weight @ embed.weight).view_as(folded.weight))
        folded.bias.copy_(classify(embed.bias))

    def load(self, folder: Path) -> None:
        self.backbone.read(folder)
        for name, module in self._beside().items():
            load_model(module, folder / f"{name}.safetensors")
        self.unfold_units()


@torch.no_grad()
def _factorise(classifier: Any, embed: Any, classify: Any) -> None:
    """Make two linear layers compute what one does, or the nearest thing to it if they are too narrow."""
    left, sizes, right = torch.linalg.svd(classifier.weight.flatten(1), full_matrices=False)
    rank = min(len(sizes), len(embed.weight))
    embed.weight[:rank], embed.bias[:rank] = right[:rank], 0
    classify.weight.zero_()[:, :rank] = (left * sizes)[:, :rank]
    classify.bias.copy_(0 if classifier.bias is None else classifier.bias)


class _Exportable(nn.Module):
    def __init__(self, model: NetworkModel, wanted: Sequence[str]) -> None:
        super().__init__()
        self.model, self._wanted = model, wanted

    def forward(self, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        outputs = self.model.outputs_of(self.model.backbone.inputs_from(tensors), ())
        return tuple(outputs.get(name) for name in self._wanted)
