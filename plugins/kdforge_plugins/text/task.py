import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kdforge import Candidate, CandidateContext, Console, DefaultsContext, Facts, Panel, Split, UserError
from kdforge_plugins.classify.report import Answers
from kdforge_plugins.classify.task import Classifying
from kdforge_plugins.classify.value_tasks import Numbers, SeveralLabels
from kdforge_plugins.loading.hub import SAFELY, downloading, transformers
from kdforge_plugins.tables.files import found_in
from kdforge_plugins.tables.rows import UNLABELLED
from kdforge_plugins.tables.table_file import ENDINGS, plain_name
from kdforge_plugins.text import offers, template
from kdforge_plugins.text.dataset import TextTable
from kdforge_plugins.text.report import with_texts
from kdforge_plugins.text.split import Text, TextAugment, TextSpec, TextSplit


class TextClassification(Classifying):
    """One class for each text, or pair of texts."""

    named_by = "text"
    free_axes = {0: "batch", 1: "tokens"}  # noqa: RUF012
    int8_operators = ("MatMul", "Gemm")  # masks and residual sums span too wide a range

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._text_column, self._pair_column = facts.get("text_column"), facts.get("pair_column")

    def baseline_augmentations(self, augment: dict[str, Any]) -> list[dict[str, Any]]:
        """Whole texts first: a part of one may not have its label."""
        whole = asdict(TextAugment())
        return [augment] if augment == whole or augment.keys() != whole.keys() else [whole, augment]

    def showing(self, split: Any, panel: Panel, answers: Answers) -> Panel:
        return with_texts(split, panel, answers) if isinstance(split, TextSplit) else panel

    def largest_sizes(self, spec: TextSpec) -> Mapping[int, int]:
        return {1: spec.max_length}

    def exported_inputs(self, spec: TextSpec, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        longest = int(inputs["attention_mask"].sum(1).max())
        return {name: part[:, spec.real_part(max(longest, 2))].contiguous() for name, part in inputs.items()}

    def input_form(self, preprocessing: dict[str, Any]) -> TextSpec:
        return TextSpec(**preprocessing)

    def candidates_named(self, role: str, name: str, context: CandidateContext) -> list[Candidate]:
        if role == "teacher":
            return [offers.named("teacher", name)]
        library = transformers()
        with downloading(name):
            config = library.AutoConfig.from_pretrained(name, **SAFELY)
        return offers.shortened(name, config.num_hidden_layers)

    def from_arguments(self, arguments: Sequence[str]) -> list[str | Path]:
        """A word that looks like a file's name is one, so that a misspelt name isn't classified."""

        def is_file(word: str) -> bool:
            return os.path.isfile(word) or (" " not in word and word.lower().endswith((*ENDINGS, ".txt")))  # noqa: PTH113

        return [Path(word) if is_file(word) else word for word in arguments]

    def example_item(self) -> str:
        return '[("a first text", "a second text")]' if self._pair_column else '"a text"'

    def samples_in(self, items: Any) -> Iterator[Text]:
        """Items are texts, pairs of texts, or the `Path`s of files of them."""
        for number, item in enumerate(super().samples_in(items), 1):
            parts = (item,) if isinstance(item, str) else item.tolist() if isinstance(item, np.ndarray) else item
            if isinstance(item, os.PathLike):
                yield from found_in(item, self._texts_in, "texts")
            elif isinstance(parts, list | tuple) and len(parts) in (1, 2) and all(isinstance(p, str) for p in parts):
                yield Text(f"text {number}", tuple(part.strip() for part in parts))
            else:
                raise UserError(f"item {number} is {item!r:.80}, which is no text, pair of texts or Path.")

    def to_predict(self, items: Sequence[Text]) -> tuple[list[str], Split]:
        if blank := next((text for text in items if not text.parts[0]), None):
            raise UserError(f"{blank.name} has no text.")
        return [text.shown for text in items], TextSplit(items, np.full(len(items), -1))

    def _texts_in(self, path: Path) -> list[Text]:
        """From the columns that the student trained on, or in a table that lacks them, from the usual ones."""
        if path.is_dir():
            raise UserError(f"{path} is a folder. Name its files of texts.")
        table = TextTable(label_column="", split_column="", group_column="")
        table_file = table.table_file(path)
        header = list(map(plain_name, table_file.header))
        if path.suffix.lower() != ".txt":
            table.text_column = self._text_column if plain_name(self._text_column or "?") in header else None
            is_same = table.text_column or not self._pair_column or plain_name(self._pair_column) in header
            table.pair_column = self._pair_column if is_same else None
        return [row.source for row in table.rows_of(table_file, UNLABELLED[0])]

    def template(
        self,
        data: Any,
        data_table: str,
        hardware: dict[str, Any],
        console: Console,
        *,
        teacher: str = "",
        student: str = template.MODEL,
    ) -> str:
        if not data.classes:
            raise UserError("the texts have no labels. Name their classes with --classes.")
        return template.recipe_for(data, data_table, teacher, student)

    def defaults(self, context: DefaultsContext) -> dict[str, Any]:
        return template.default_tables(context)


class TextMultilabel(SeveralLabels, TextClassification):
    """Any number of labels for each text, or pair of texts."""


class TextRegression(Numbers, TextClassification):
    """One or more numbers for each text, or pair of texts."""
