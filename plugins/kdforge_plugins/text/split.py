"""A split of texts: rows and view numbers in, each model's own tokens out."""

import hashlib
import json
import random
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from kdforge import require
from kdforge_plugins.tables.split import ClassSplit

VERSION = 1  # of stored outputs: raise it whenever the same text would give other tokens
_MEASURED_TEXTS = 5000
_PIECE = re.compile(r"\w{1,9}|\S")  # about a token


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

    def hashed(self) -> bytes | str:
        """As `RowDataset.scanned` gives it."""
        return self.content + self.likeness if self.parts[0] else "has no text"

    @property
    def likeness(self) -> bytes:
        """Case, spacing and the spelling of accents don't make another text."""
        words = [unicodedata.normalize("NFKC", part).casefold().split() for part in self.parts]
        return hashlib.sha256(json.dumps(words).encode()).digest()[:8]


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
class TextSpec:
    """`tokenizer` is a `tokenizer.json`. With `segments`, the model is told which of a pair each token is from."""

    tokenizer: str
    max_length: int
    pad_id: int
    segments: bool
    pads_left: bool = False

    def encoded(self, texts: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        """(B, `width_for` them) each."""
        each = _encodings(_encoder(self.tokenizer, self.max_length), texts)
        lengths = np.array(list(map(len, each)))
        mask = np.arange(self.width_for(int(lengths.max()))) < lengths[:, None]
        mask = mask[:, ::-1] if self.pads_left else mask

        def padded(field: str, padding: int) -> Tensor:
            table = np.full(mask.shape, padding)
            table[mask] = np.fromiter(chain.from_iterable(getattr(one, field) for one in each), np.int64)
            return torch.from_numpy(table)

        inputs = {"input_ids": padded("ids", self.pad_id), "attention_mask": torch.from_numpy(mask.astype(np.int64))}
        return inputs | ({"token_type_ids": padded("type_ids", 0)} if self.segments else {})

    def width_for(self, longest: int) -> int:
        return self.max_length

    def real_part(self, length: int) -> slice:
        """The positions that hold all of the texts of up to this length."""
        return slice(-length, None) if self.pads_left else slice(length)


def _encodings(encoder: Any, texts: Sequence[Sequence[str]]) -> list[Any]:
    # Half of a surrogate pair, which a cut tweet can end in, would stop the tokenizer.
    whole = [tuple(part.encode(errors="replace").decode() for part in parts) for parts in texts]
    return encoder.encode_batch_fast([parts if len(parts) > 1 else parts[0] for parts in whole])


@lru_cache(8)
def _encoder(tokenizer: str, max_length: int | None = None) -> Any:
    encoder = require("tokenizers", "transformers").Tokenizer.from_str(tokenizer)
    if max_length:
        encoder.enable_truncation(max_length)
    return encoder


@dataclass(eq=False)
class TextSplit(ClassSplit):
    form_type = TextSpec

    sources: Sequence[Text]
    augment: TextAugment | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.augment = None if self.augment == TextAugment() else self.augment

    def code_versions(self) -> object:
        return VERSION

    def unmixed(self) -> TextSplit:
        """The whole texts, which are what the labels are for."""
        return replace(self, augment=None) if self.augment else self

    def lengths(self, tokenizer: str) -> np.ndarray:
        """In tokens, of some thousands of the texts."""
        texts = [text.parts for text in self.sources[:: -(-len(self) // _MEASURED_TEXTS)]]
        return np.array(list(map(len, _encodings(_encoder(tokenizer), texts))))

    def findings(self, spec: TextSpec) -> list[str]:
        share = (self.lengths(spec.tokenizer) > spec.max_length).mean()
        return [f"{max(share, 0.001):.1%} of the texts are cut at {spec.max_length} tokens."] if share else []

    def inputs(self, rows: np.ndarray, view: int, specs: Sequence[TextSpec]) -> list[dict[str, Tensor]]:
        texts = [self._viewed(row, view) for row in rows.tolist()]
        return [spec.encoded(texts) for spec in specs]

    def by_size(self, rows: np.ndarray, view: int) -> np.ndarray:
        sizes = [sum(len(_PIECE.findall(part)) for part in self._viewed(row, view)) for row in rows.tolist()]
        return rows[np.argsort(sizes, kind="stable")]

    def _viewed(self, row: int, view: int) -> Sequence[str]:
        if not self.augment:
            return self._parts_of(row, view)
        draw = random.Random(self.seed_of(row, view))
        return [self.augment.changed(part, draw) for part in self._parts_of(row, view)]

    def _parts_of(self, row: int, view: int) -> Sequence[str]:
        return self.sources[row].parts
