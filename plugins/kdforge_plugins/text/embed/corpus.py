"""Texts for an encoder, and new ones made by cutting and joining them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from kdforge import UserError, digest
from kdforge_plugins.embed.dataset import Embeddable, Listed, PlaceSpec
from kdforge_plugins.tables.columns import Reader, has_column
from kdforge_plugins.tables.contents import number_columns
from kdforge_plugins.tables.rows import Row
from kdforge_plugins.tables.table_file import TableFile
from kdforge_plugins.text.dataset import NAMES, Texts
from kdforge_plugins.text.split import Text, TextAugment, TextSpec, TextSplit

_TITLE_ROWS = 5


@dataclass(frozen=True, kw_only=True)
class CorpusAugment(TextAugment):
    """The first view is always the text itself. The others cost only a teacher's pass each."""

    splice: Annotated[float, Field(ge=0, le=1), "chance of putting another text's words in place of a part"] = 0.0

    def spliced(self, text: str, others: Sequence[Text], draw: random.Random) -> str:
        if draw.random() >= self.splice:
            return text
        start, end = text.split(), draw.choice(others).parts[0].split()
        cut = draw.uniform(0.25, 0.75)
        return " ".join(start[: max(round(cut * len(start)), 1)] + end[round(cut * len(end)) :])


@dataclass(eq=False)
class CorpusSplit(Listed, TextSplit):
    """`pairs` and `repeats` are the extra targets of `Embedded`."""

    form_type = TextSpec | PlaceSpec

    augment: CorpusAugment | None = None
    pairs: np.ndarray | None = field(default=None, kw_only=True)
    repeats: np.ndarray | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.augment = None if self.augment == CorpusAugment() else self.augment
        self._view_keys: dict[int, np.ndarray] = {}

    def training_subset(self, rows: np.ndarray) -> CorpusSplit:
        extras = {name: part[rows] for name in ("pairs", "repeats") if (part := getattr(self, name)) is not None}
        return replace(super().training_subset(rows), **extras)

    def unmixed(self) -> CorpusSplit:
        return self

    def extra_targets(self, rows: np.ndarray, view: int) -> dict[str, Tensor]:
        extras = {"pair": self.pairs, "repeat": self.repeats}
        return {name: torch.tensor(part[rows]) for name, part in extras.items() if part is not None}

    def cache_keys(self, view: int) -> tuple[str, np.ndarray]:
        """By the very words, so that a view is found again whatever made it."""
        if view and self.augment and view not in self._view_keys:
            texts = (Text("", tuple(self._viewed(row, view))) for row in range(len(self)))
            self._view_keys = {view: np.frombuffer(b"".join(text.content for text in texts), "S16")}
        return digest(self.code_versions()), self._view_keys.get(view, super().cache_keys(view)[1])

    def _viewed(self, row: int, view: int) -> Sequence[str]:
        if not (view and self.augment):
            return self.sources[row].parts
        draw = random.Random(self.seed_of(row, view))
        return [self.augment.changed(self.augment.spliced(self.sources[row].parts[0], self.sources, draw), draw)]


@dataclass(eq=False, kw_only=True)
class Corpus(Embeddable, Texts):
    """Texts to embed: a `.txt` file with one on each line, or a table as for `text`. Labels are optional.

    Both texts of a pair are samples. Where validation's pairs have scores, the models are scored on those.
    """

    task = "text_embedding"
    names = {**NAMES, "score": (("score", "similarity", "similarityscore", "relatedness", "relatednessscore"),)}  # noqa: RUF012

    score_column: Annotated[str | None, 'of pairs; unset: found by its usual names; "": none'] = None
    augment: CorpusAugment = CorpusAugment()

    def name_of(self, source: Text) -> str:
        return source.parts[0]

    def rows_of(self, table_file: TableFile, split: str, reader: Reader | None = None) -> list[Row]:
        _refuse_title(table_file)
        rows = super().rows_of(table_file, split, reader)
        if all(len(row.source.parts) == 1 for row in rows):
            return rows
        column, singles = self._score_column(table_file, reader) if reader else None, []
        for row, (number, cells) in zip(rows, table_file.rows, strict=True):
            score = None if column is None or len(row.source.parts) < 2 else _number(cells[column], row.source.name)
            group = row.group or f"{table_file.path}, row {number}"  # so that a holdout keeps it whole
            values = None if score is None else {f"{table_file.path}, row {number}": score}
            singles += [
                Row(Text(row.source.name, (part,)), None, row.split, group, values=values) for part in row.source.parts
            ]
        return singles

    def _score_column(self, table_file: TableFile, reader: Reader) -> int | None:
        """Pairs have no classes, so a numeric label is a score too."""
        score, label = (reader.column(table_file, role, False) for role in ("score", "label"))
        if score is None and label is not None and self.score_column is None:
            return next(iter(number_columns(table_file, [label])), None)
        return score

    def _split(self, rows: list[Row], training: bool) -> Any:
        """A text that stands twice is trained on once."""
        return super()._split(
            list({(row.content, row.label): row for row in rows}.values()) if training else rows, training
        )

    def split_of(self, rows: list[Row], training: bool) -> CorpusSplit:
        split = super().split_of(rows, training)
        if not training:
            split.repeats = np.append(False, split.keys[1:] == split.keys[:-1])  # rows are sorted by content
            numbers = {pair: n for n, pair in enumerate(sorted({pair for row in rows for pair in row.values or ()}))}
            pairs = [next(((numbers[p], s) for p, s in (row.values or {}).items()), (np.nan, np.nan)) for row in rows]
            split.pairs = np.array(pairs, np.float32) if len(numbers) > 1 else None
        return split

    def new_split(self, sources: list[Text], labels: np.ndarray, contents: str, training: bool) -> CorpusSplit:
        return CorpusSplit(sources, labels, contents, self.augment if training else None, self.seed)

    def contents(self) -> dict[str, str]:
        scored = {} if self.val.pairs is None else {"the validation pairs": digest(self.val.pairs.tobytes())}
        return super().contents() | scored


def _refuse_title(table_file: TableFile) -> None:
    """With no labels to miss, a table under a title would be read by its contents, and lose its pairs."""
    for number, cells in table_file.rows[:_TITLE_ROWS] if len(table_file.header) > 1 else ():
        if has_column(replace(table_file, header=cells), NAMES["text"]) and not has_column(table_file, NAMES["text"]):
            raise UserError(f"row {number} of {table_file.path} is its header. Remove the rows above it.", "path")


def _number(cell: str, place: str) -> float | None:
    try:
        number = float(cell.replace(",", ".") or "nan")
    except ValueError:
        raise UserError(
            f'{place}: the score {cell!r:.40} is no number. Mend it, or set this to "".', "score_column"
        ) from None
    return number if np.isfinite(number) else None
