"""A split of texts: rows and view numbers in, each model's own tokens out."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from kdforge import Split, Targets, digest, require


@dataclass(frozen=True, slots=True)
class Text:
    """`parts` is one text, or a pair."""

    name: str
    parts: tuple[str, ...]

    @property
    def shown(self) -> str:
        return " | ".join(self.parts)

    @property
    def content(self) -> bytes:
        return hashlib.sha256(json.dumps(self.parts).encode()).digest()[:16]


@dataclass(frozen=True, kw_only=True)
class TextAugment:
    """Either can change a text's class, so they suit losses that follow the teacher better than `ce`."""

    span: Annotated[float, Field(ge=0, le=1), "chance of keeping only a random run of the words"] = 0.0
    drop: Annotated[float, Field(ge=0, lt=1), "chance of leaving out each word"] = 0.0

    def changed(self, text: str, draw: random.Random) -> str:
        words = every = text.split()
        if words and draw.random() < self.span:
            length = draw.randint(min(2, len(words)), len(words))
            words = words[draw.randint(0, len(words) - length) :][:length]
        words = [word for word in words if draw.random() >= self.drop] or words
        return text if words == every else " ".join(words)


@dataclass(frozen=True, kw_only=True)
class TextForm:
    """`tokenizer` is a `tokenizer.json`. With `segments`, the model is told which of a pair each token is from."""

    tokenizer: str
    max_length: int
    pad_id: int
    segments: bool

    def encoded(self, texts: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """(B, max_length) each, padded on the right."""
        encoder = _encoder(self)
        # Half of a surrogate pair, which a cut tweet can end in, would stop the tokenizer.
        each = [encoder.encode(*(part.encode(errors="replace").decode() for part in parts)) for parts in texts]
        fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
        fields |= {"token_type_ids": "type_ids"} if self.segments else {}
        return {name: torch.tensor([getattr(one, field) for one in each]) for name, field in fields.items()}


@lru_cache(8)
def _encoder(form: TextForm) -> Any:
    encoder = require("tokenizers", "transformers").Tokenizer.from_str(form.tokenizer)
    encoder.enable_truncation(form.max_length)
    encoder.enable_padding(length=form.max_length, pad_id=form.pad_id)
    return encoder


@dataclass(eq=False)
class TextSplit(Split):
    """`contents` is a hash of all the texts, in order."""

    form_type = TextForm

    sources: Sequence[Text]
    labels: np.ndarray
    contents: str = ""
    augment: TextAugment = TextAugment()
    seed: int = 0
    class_weights: np.ndarray | None = None
    sampling_weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.labelled = self.labels >= 0
        views = None if self.augment == TextAugment() else (self.augment, self.seed)
        self.fingerprint = digest(self.contents, views, Path(__file__).read_bytes())

    def unmixed(self) -> TextSplit:
        """The whole texts, which are what the labels are for."""
        return self if self.augment == TextAugment() else replace(self, augment=TextAugment())

    def targets(self, rows: np.ndarray, view: int) -> Targets:
        labels = self.labels[rows]
        weights: Any = None if self.class_weights is None else torch.tensor(self.class_weights[labels])
        return Targets(labels=torch.tensor(labels), indices=torch.tensor(rows), weights=weights)

    def inputs(self, rows: np.ndarray, view: int, forms: Sequence[TextForm]) -> list[dict[str, Tensor]]:
        draws = {row: random.Random(f"{self.seed}/{view}/{row}") for row in rows.tolist()}
        texts = {row: [self.augment.changed(part, draws[row]) for part in self.sources[row].parts] for row in draws}
        return [form.encoded([texts[row] for row in rows.tolist()]) for form in forms]
