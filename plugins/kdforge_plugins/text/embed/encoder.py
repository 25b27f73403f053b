"""A sentence-transformers model as the core sees it: tokens in, and its own vector out."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdforge import Outputs, Student, licence_of, require
from kdforge_plugins.classify.classifier import cast_weights
from kdforge_plugins.embed.space import Encoder, Space
from kdforge_plugins.loading.hub import hushed
from kdforge_plugins.text.lengths import Tokens, by_length
from kdforge_plugins.text.split import TextSpec


def library(part: str = "") -> Any:
    with hushed():
        return require(f"sentence_transformers{part}", "embedding", package="sentence-transformers")


def modules() -> Any:
    return library(".sentence_transformer.modules")


@dataclass(frozen=True, kw_only=True)
class SentenceSpec(TextSpec):
    """`prompt` goes before each text. A batch is padded only as far as its longest text needs."""

    prompt: str = ""

    def encoded(self, texts: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        return super().encoded([(self.prompt + " ".join(parts),) for parts in texts])

    def width_for(self, longest: int) -> int:
        return min(16 * math.ceil(max(longest, 1) / 16), self.max_length)


class SentenceModel(Encoder, Student):
    """`net` begins with a transformer or a static table. `prompt_length` is for a pooling that skips the prompt."""

    version = 1
    input_form: SentenceSpec
    unrounded = ("embedding",)

    def __init__(self, net: Any, spec: SentenceSpec, name: str, prompt_length: int = 0, dropout: bool = False) -> None:
        super().__init__()
        self.net, self.input_form, self.name = net, spec, name
        self.prompt_length, self.dropout = prompt_length, dropout
        self.is_static = isinstance(net[0], modules().StaticEmbedding)
        self.settings = repr(net), "" if self.is_static else net[0].config.to_json_string()  # for the store's key

    @property
    def width(self) -> int:
        return self.net.get_embedding_dimension()

    def embed_in(self, space: Space, has_learned_it: bool = False) -> None:
        if not space.width:
            return
        if isinstance(self.net[-1], modules().Normalize):
            del self.net[-1]
        if not (has_learned_it and self.width == space.width):
            self.has_new_head = True
            self.add_head(space.width)
        if space.unit:
            self.net.append(modules().Normalize())

    def add_head(self, width: int) -> None:
        self.net.append(modules().Dense(self.width, width, activation_function=None))

    def set_head(self, weight: Tensor, bias: Tensor) -> None:
        self.net[self._head_place].linear.load_state_dict({"weight": weight, "bias": bias})

    @property
    def _head_place(self) -> int:
        return len(self.net) - 1 - isinstance(self.net[-1], modules().Normalize)

    def forward(self, inputs: Tokens, wanted: Collection[str] = ()) -> Outputs:
        embedding, pooled = self.run(inputs) if self.is_static else by_length(self.run, inputs, self.input_form)
        return Outputs(embedding=embedding, extras={"pooled": pooled})

    def run(self, inputs: Tokens) -> list[Tensor]:
        """The embedding, and what the head takes: the last linear layer's input, or a static table's mean."""
        first, *rest = self.net
        if self.is_static:
            features = {"sentence_embedding": _mean_vector(first.embedding.weight, inputs)}
        else:
            features = first(inputs | ({"prompt_length": self.prompt_length} if self.prompt_length else {}))
        pooled = features.get("sentence_embedding")
        for module in rest:
            pooled = features.get("sentence_embedding") if hasattr(module, "linear") else pooled
            features = module(features)
        embedding = features["sentence_embedding"]
        return [embedding[:, : self.net.truncate_dim].float(), embedding if pooled is None else pooled]

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.dropout)

    def describe(self) -> dict[str, str]:
        layers = "none" if self.is_static else str(getattr(self.net[0].config, "num_hidden_layers", ""))
        return super().describe() | {"layers": layers, "dimensions": str(self.width)}

    def why_missing(self, key: str) -> str:
        return "A sentence encoder gives only its embedding."

    def prepare_frozen(self, dtype: torch.dtype) -> None:
        cast_weights(self.net, dtype)

    def module_at(self, path: str) -> nn.Module:
        return (self.net if self.is_static else self.net[0].model).get_submodule(path)

    def exportable(self, wanted: Sequence[str]) -> nn.Module:
        return _Exportable(copy.deepcopy(self).cpu().requires_grad_(False)).eval()

    def plain(self) -> nn.Module:
        return copy.deepcopy(self.net)

    def licence(self) -> str:
        return licence_of(self.name)

    def save(self, folder: Path) -> None:
        with hushed():
            self.net.save(str(folder), create_model_card=False)

    def load(self, folder: Path) -> None:
        """The library has read the weights along with the structure."""


def _mean_vector(table: Tensor, inputs: Tokens) -> Tensor:
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    shares = (mask / mask.sum(1, keepdim=True).clamp(min=1)).to(table.dtype)
    if torch.compiler.is_exporting():  # a bag would be exported as a loop
        return (F.embedding(ids, table) * shares[..., None]).sum(1)
    return F.embedding_bag(ids, table, mode="sum", per_sample_weights=shares)


class _Exportable(nn.Module):
    def __init__(self, model: SentenceModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor, segments: Tensor | None = None) -> tuple[Tensor]:
        inputs = {"input_ids": ids, "attention_mask": mask} | ({} if segments is None else {"token_type_ids": segments})
        return (self.model.run(inputs)[0],)
