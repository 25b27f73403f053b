"""Teachers that know classes by their names."""

import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdforge import Adaptation, Model, ModelContext, Outputs, Teacher, UserError, digest
from kdforge_plugins.classify.kinds import kind_in

_AT_ONCE = 32


def phrases_of(context: ModelContext, prompts: Sequence[str]) -> list[list[str]]:
    """For each class, every prompt around each of its descriptions, or else around its name."""
    if not context.classes or kind_in(context.facts) != "class":
        raise UserError("needs one class a sample, and the classes' names. Set data.class_names.", "use")
    if not prompts or not all("{}" in prompt for prompt in prompts):
        raise UserError('should each hold "{}", where the name goes.', "prompts")
    descriptions = context.facts.get("descriptions", {})
    return [
        [prompt.replace("{}", words) for words in descriptions.get(name) or [_in_words(name)] for prompt in prompts]
        for name in context.classes
    ]


def _in_words(name: str) -> str:
    return " ".join(re.sub(r"[_/-]|(?<=[a-z])(?=[A-Z])", " ", name).lower().split())


class ZeroShot(Teacher):
    """Its logits come from the classes' names alone."""

    def describe(self) -> dict[str, str]:
        return super().describe() | {"model": f"{self.models[0].name}, zero-shot"}


class ByLikeness(ZeroShot):
    """The logits are `scale` times the cosines between a sample's embedding and the mean of each class's phrases'."""

    def __init__(self, model: Model, phrases: list[list[str]], reader: nn.Module, scale: float) -> None:
        """`reader` holds the weights that `embedded` uses."""
        super().__init__(model)
        self._phrases, self._reader, self._scale = phrases, reader, scale
        self._vectors: Tensor | None = None

    def embedded(self, texts: list[str], device: torch.device) -> Tensor:
        raise NotImplementedError

    def fit(self, adaptation: Adaptation) -> None:
        phrases = [each[:1] for each in self._phrases] if adaptation.trial else self._phrases
        texts = [text for each in phrases for text in each]

        @torch.no_grad()
        def compute() -> dict[str, Tensor]:
            parts = []
            with adaptation.console.progress("Reading the class names", len(texts), "phrases") as meter:
                for start in range(0, len(texts), _AT_ONCE):
                    parts.append(F.normalize(self.embedded(texts[start : start + _AT_ONCE], adaptation.device).float()))
                    meter.advance(len(parts[-1]))
            by_class = torch.cat(parts).split(list(map(len, phrases)))
            return {"vectors": F.normalize(torch.stack([each.mean(0) for each in by_class]))}

        weights = digest(*(each.detach().float().cpu().numpy().data for each in self._reader.parameters()))
        self._vectors = adaptation.remembered(compute, phrases, weights, type(self).embedded)["vectors"]

    def output(self, key: str, sources: Sequence[Outputs]) -> Tensor | None:
        if key != "logits":
            return sources[0].get(key)
        embedding: Any = sources[0].get("embedding")
        if self._vectors is None:  # a dry run, before `fit`
            return embedding.new_zeros(len(embedding), len(self._phrases))
        self._vectors = self._vectors.to(embedding.device)
        return self._scale * F.normalize(embedding) @ self._vectors.T
