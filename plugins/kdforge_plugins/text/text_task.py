"""What every task on texts shares."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from kdforge import Facts, Split, Task, UserError
from kdforge_plugins.tables.columns import has_column
from kdforge_plugins.tables.files import files_under, found_in
from kdforge_plugins.tables.rows import UNLABELLED, some
from kdforge_plugins.tables.streaming import parts_in
from kdforge_plugins.tables.table_file import ENDINGS, TableFile, plain_name
from kdforge_plugins.text.dataset import NAMES, TextTable
from kdforge_plugins.text.split import Text, TextSpec, TextSplit

_FILES = (*ENDINGS, ".txt", ".parquet")


class OnTexts(Task):
    facts: Facts
    takes_pairs: ClassVar[bool] = True
    takes_folders: ClassVar[bool] = False
    _column = ""

    named_by = "text"
    free_axes = {0: "batch", 1: "tokens"}  # noqa: RUF012
    int8_operators = ("MatMul", "Gemm")  # masks and residual sums span too wide a range

    def largest_sizes(self, spec: TextSpec) -> Mapping[int, int]:
        return {1: spec.max_length}

    def exported_inputs(self, spec: TextSpec, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        longest = int(inputs["attention_mask"].sum(1).max())
        return {name: part[:, spec.real_part(max(longest, 2))].contiguous() for name, part in inputs.items()}

    def input_form(self, preprocessing: dict[str, Any]) -> TextSpec:
        return TextSpec(**preprocessing)

    def from_arguments(self, arguments: Sequence[str]) -> list[str | Path]:
        """A word that looks like a file's name is one, so that a misspelt name isn't classified."""

        def is_file(word: str) -> bool:
            exists = os.path.exists if self.takes_folders else os.path.isfile
            return exists(word) or (" " not in word and word.lower().endswith(_FILES))

        return [Path(word) if is_file(word) else word for word in arguments]

    def example_item(self) -> str:
        return (
            '[("a first text", "a second text")]' if self.takes_pairs and self.facts.get("pair_column") else '"a text"'
        )

    def samples_in(self, items: Any) -> Iterator[Text]:
        """Items are texts, pairs of texts, or the `Path`s of files of them."""
        for number, item in enumerate(super().samples_in(items), 1):
            parts = (item,) if isinstance(item, str) else item.tolist() if isinstance(item, np.ndarray) else item
            if isinstance(item, os.PathLike):
                yield from found_in(item, self._texts_in, "texts")
            elif (
                isinstance(parts, list | tuple)
                and 1 <= len(parts) <= 1 + self.takes_pairs
                and all(isinstance(p, str) for p in parts)
            ):
                yield Text(f"text {number}", tuple(part.strip() for part in parts))
            else:
                raise UserError(f"item {number} is {item!r:.80}, which is no text, pair of texts or Path.")

    def to_predict(self, items: Sequence[Text]) -> tuple[list[str], Split]:
        if blank := next((text for text in items if not text.parts[0]), None):
            raise UserError(f"{blank.name} has no text.")
        return [text.shown for text in items], TextSplit(items, np.full(len(items), -1))

    def read_column(self, name: str) -> None:
        self._column = name

    def _texts_in(self, path: Path) -> Iterator[Text]:
        if path.is_dir() and not self.takes_folders:
            raise UserError(f"{path} is a folder. Name its files of texts.")
        files = (
            [Path(file) for _, file in files_under(path) if file.lower().endswith(_FILES)] if path.is_dir() else [path]
        )
        for part in (part for file in files for part in parts_in(file)):
            yield from (row.source for row in self._table_for(part).rows_of(part, UNLABELLED[0]))

    def _table_for(self, part: TableFile) -> TextTable:
        """With the columns that the student trained on, or in a table that lacks them, the usual ones."""
        table, header = TextTable(label_column="", split_column="", group_column=""), list(map(plain_name, part.header))
        text, pair = self.facts.get("text_column"), self.facts.get("pair_column")
        if part.path.suffix.lower() != ".txt":
            table.text_column = self._column or (text if plain_name(text or "?") in header else None)
            table.pair_column = pair if table.text_column or not pair or plain_name(pair) in header else None
            if self._column or not self.takes_pairs:
                table.pair_column = ""
            if not (self.takes_pairs or table.text_column or has_column(part, NAMES["text"])):
                raise UserError(f"should name the texts of {part.path}: {some(map(repr, part.header))}.", "--column")
        return table
