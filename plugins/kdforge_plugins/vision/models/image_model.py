"""A network as the core sees it: bytes in; logits, the embedding and any stage out."""

import copy
import json
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from safetensors.torch import load_model, save_model
from timm.layers import BatchNormAct2d, SyncBatchNormAct
from torch import Tensor, nn

from kdforge import Outputs, Split, UserError, load_state, suggest
from kdforge_plugins.classify.classifier import Classifier, cast_weights
from kdforge_plugins.classify.sampling import outputs_on
from kdforge_plugins.vision.images.input_spec import ImageSpec
from kdforge_plugins.vision.models import folding, tracing
from kdforge_plugins.vision.models.backbone import Backbone, read_config
from kdforge_plugins.vision.models.convolutions import cpu_convolutions

_FEATURES, _MEANS = "features.", "stage_means"


class ImageModel(Classifier):
    """The network stays as its library made it, and hooks read what is inside.

    An embedding head lives beside the network, whose own classifier then only receives the folded weights.
    """

    version = 1
    input_form: ImageSpec
    _scale: Tensor
    _shift: Tensor

    def __init__(self, backbone: Backbone, classes: list[str] | None) -> None:
        """`classes` is None for a classifier that is kept as it is, and empty where there is nothing to classify."""
        super().__init__()
        self.backbone, self.net, self.name, self.classes = backbone, backbone.module, backbone.name, classes
        self.namings, self.trained, self.has_head = backbone.namings, backbone.trained, backbone.has_head
        self.capturable = backbone.capturable
        self.traces_unlisted_stages = backbone.traces_unlisted_stages  # so that the store's key covers it
        self.head: nn.Sequential | None = None
        self._seen: dict[str, Tensor] = {}
        self._wanted_paths: set[str] = set()
        self._hooks: dict[tuple[str, nn.Module], Any] = {}
        self.set_input_spec(backbone.spec)
        calls, output = backbone.trace()
        classifier = backbone.find_classifier(calls, output) or backbone.classifier()
        self.classifier_path, self._embedding_path = classifier.path, tracing.find_embedding(calls, classifier)
        # A softmax at the end is skipped; pooling after the classifier, or a second classifier, is not.
        scores = classifier.result.flatten(1)
        self._ends_in_classifier = scores.shape == output.shape and any(
            torch.allclose(output, candidate, atol=1e-6)
            for candidate in (scores, scores.softmax(1), scores.log_softmax(1), scores.sigmoid())
        )
        self.lay_out()

    def lay_out(self) -> None:
        if self.backbone.takes_channels_last:
            self.to(memory_format=torch.channels_last)

    def set_input_spec(self, spec: ImageSpec) -> None:
        self.input_form = self.backbone.spec = spec
        mean, std = torch.tensor(spec.mean), torch.tensor(spec.std)
        self.register_buffer("_scale", 1 / (255 * std), persistent=False)
        self.register_buffer("_shift", -mean / std, persistent=False)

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
        """Stage names and their modules' paths. A network with fewer than four lacks the first ones."""
        paths = self.backbone.stage_paths()[-4:]
        return {f"stage{number}": path for number, path in enumerate(paths, start=5 - len(paths))}

    def forward(self, inputs: Tensor, wanted: Collection[str] = ()) -> Outputs:
        """`inputs`: (B, H, W, channels) bytes. Clips have time after B."""
        return self.from_pixels(torch.addcmul(self._shift, inputs, self._scale).movedim(-1, -3), wanted)

    def from_pixels(self, pixels: Tensor, wanted: Collection[str]) -> Outputs:
        """`pixels`: (B, channels, H, W), normalised. The outputs of (B, time, channels, H, W) are means over time."""
        if pixels.ndim == 5:
            return _over_time(self.from_pixels(pixels.flatten(0, 1), wanted), pixels.shape[1])
        names = [key.removeprefix(_FEATURES) for key in wanted if key.startswith(_FEATURES)]
        paths = {name: self.stage_paths.get(name, name) for name in names if name != _MEANS}
        earlier = list(self.stage_paths.values())[:-1] if _MEANS in names else []  # the embedding stands for the last
        self._watch([*paths.values(), *earlier])
        output = self.backbone.run(pixels if self.backbone.takes_channels_last else pixels.contiguous())
        seen = {key: self._seen.pop(key) for key in list(self._seen)}
        embedding = seen["<embedding>"].mean((2, 3)) if seen["<embedding>"].ndim == 4 else seen["<embedding>"]
        logits = seen["<logits>"].flatten(1) if self._ends_in_classifier else output
        if self.head:
            embedding = self.head[0](embedding)
            logits = self.head[1](embedding)
        features = {name: self.backbone.as_map(seen[path]) for name, path in paths.items() if path in seen}
        if _MEANS in names:
            maps = (self.backbone.as_map(seen[path]) for path in earlier)
            features[_MEANS] = torch.cat([*(each.mean((2, 3)) for each in maps if each.ndim == 4), embedding], 1)
        return Outputs(logits=None if self.classes == [] else logits, embedding=embedding, features=features)  # type: ignore[arg-type]

    @torch.compiler.disable
    def _watch(self, paths: Collection[str]) -> None:
        """Hooks stay once set, so a compiled network keeps them, and are set again on a module that was replaced."""
        self._wanted_paths = {"<embedding>", "<logits>", *paths}
        for key, path in {
            "<embedding>": self._embedding_path,
            "<logits>": self.classifier_path,
            **{p: p for p in paths},
        }.items():
            try:
                module = self.net.get_submodule(path)
            except AttributeError:
                continue
            if (key, module) not in self._hooks:
                if key == "<embedding>":
                    self._hooks[key, module] = module.register_forward_pre_hook(partial(self._keep, key))
                else:
                    self._hooks[key, module] = module.register_forward_hook(partial(self._keep, key))

    def _keep(self, key: str, _: nn.Module, *given_and_result: Any) -> None:
        if key in self._wanted_paths and (tensor := tracing.first_tensor(given_and_result[-1])) is not None:
            self._seen[key] = tensor.clone()  # a later in-place ReLU or dropout would overwrite it

    def describe(self) -> dict[str, str]:
        return super().describe() | {"input": "{} x {}".format(*self.input_form.size)}

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.net.parameters())

    def why_missing(self, key: str) -> str:
        if key == "logits":
            return "The data has no classes."
        if key == f"{_FEATURES}frames":
            return "It takes clips: single images have no time."
        modules = [path for path, _ in self.net.named_modules() if path]
        hint = suggest(key.removeprefix(_FEATURES), [*self.stage_paths, _MEANS, *modules])
        return (
            f"Name one of {', '.join(self.stage_paths)}, or a module's path. {hint}"
            if key.startswith(_FEATURES)
            else ""
        )

    def prepare_frozen(self, dtype: torch.dtype) -> None:
        folding.fold_batch_norms(self.backbone, watched={module for _, module in self._hooks})
        self.lay_out()
        if self._scale.is_cpu:
            # On a CPU, fused attention with a position bias is slower than the plain products.
            folding.unfuse_attention(m for m in self.net.modules() if getattr(m, "rel_pos", None) is not None)
        cast_weights(self.net, dtype)

    def heads(self) -> list[nn.Module]:
        return [self.head or self.classifier, *self._beside().values()]

    def _beside(self) -> dict[str, nn.Module]:
        """What is learned outside the network: an embedding head, and what transforms add."""
        return {name: module for name, module in self.named_children() if module is not self.net}

    def refit_head(self, split: Split, rows: np.ndarray) -> None:
        if self._ends_in_classifier and self.classifier.bias is not None:
            (embeddings,) = outputs_on(self, split, rows, ["embedding"], self._scale.device)
            self.fit_classifier(embeddings, split.targets(rows, 0).labels)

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

    def module_at(self, path: str) -> nn.Module:
        return self.net.get_submodule(path)

    def training_modules(self, device: torch.device) -> AbstractContextManager[Any]:
        return cpu_convolutions(self.net) if device.type == "cpu" else nullcontext()

    def synchronised_norm(self, module: nn.Module) -> type[nn.SyncBatchNorm] | None:
        return SyncBatchNormAct if isinstance(module, BatchNormAct2d) else super().synchronised_norm(module)

    def save(self, folder: Path) -> None:
        """`model.safetensors` is the plain network; an embedding head is folded into it, and kept in a file beside."""
        for name, module in self._beside().items():
            save_model(module, str(folder / f"{name}.safetensors"))
        if self.head:
            self._fold_head()
        config = self.backbone.write(folder, self.classes or [])
        self.lay_out()
        preprocessing = {key: value for key, value in asdict(self.input_form).items() if key != "view_size"}
        config |= {"classes": self.classes, "preprocessing": preprocessing}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    @torch.no_grad()
    def _fold_head(self) -> None:
        head: Any = self.head
        embed, classify = copy.deepcopy(head).cpu().double()
        folded: Any = self.net.get_submodule(self.classifier_path)
        folded.weight.copy_((classify.weight @ embed.weight).view_as(folded.weight))
        folded.bias.copy_(classify(embed.bias))

    def load(self, folder: Path) -> None:
        self.backbone.read(folder)
        for name, module in self._beside().items():
            load_model(module, folder / f"{name}.safetensors")
        device = self._scale.device
        self.set_input_spec(TypeAdapter(ImageSpec).validate_python(read_config(folder)["preprocessing"]))
        self.to(device)


@torch.no_grad()
def _factorise(classifier: Any, embed: Any, classify: Any) -> None:
    """Make two linear layers compute what one does, or the nearest thing to it if they are too narrow."""
    left, sizes, right = torch.linalg.svd(classifier.weight.flatten(1), full_matrices=False)
    rank = min(len(sizes), len(embed.weight))
    embed.weight[:rank], embed.bias[:rank] = right[:rank], 0
    classify.weight.zero_()[:, :rank] = (left * sizes)[:, :rank]
    classify.bias.copy_(0 if classifier.bias is None else classifier.bias)


def _over_time(each: Outputs, frames: int) -> Outputs:
    def pooled(part: Any) -> Any:
        return None if part is None else part.unflatten(0, (-1, frames)).mean(1)

    features = {name: pooled(part) for name, part in each.features.items()}
    features["frames"] = each.embedding.unflatten(0, (-1, frames))
    return Outputs(logits=pooled(each.logits), embedding=pooled(each.embedding), features=features)


class _Exportable(nn.Module):
    def __init__(self, model: ImageModel, wanted: Sequence[str]) -> None:
        super().__init__()
        self.model, self._wanted = model, wanted
        model._watch(())

    def forward(self, pixels: Tensor) -> tuple[Tensor | None, ...]:
        outputs = self.model.from_pixels(pixels, ())
        return tuple(outputs.get(name) for name in self._wanted)
