import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from kdforge import Candidate, CandidateContext, Console, Dataset, Facts, Reporter, Split, UserError
from kdforge_plugins.classify.task import Classifying
from kdforge_plugins.classify.template import line, model_lines
from kdforge_plugins.loading.hub import SAFELY, downloading, quiet_transformers
from kdforge_plugins.tables.files import found_in
from kdforge_plugins.tables.rows import UNLABELLED
from kdforge_plugins.tables.table_file import ENDINGS, plain_name
from kdforge_plugins.text import offers
from kdforge_plugins.text.dataset import TextTable
from kdforge_plugins.text.report import TextReport
from kdforge_plugins.text.split import Text, TextAugment, TextSpec, TextSplit

_MODEL = "distilbert/distilbert-base-uncased"


class TextClassification(Classifying):
    """One class for each text, or pair of texts."""

    named_by = "text"
    free_axes = {0: "batch", 1: "tokens"}  # noqa: RUF012
    int8_operators = ("MatMul", "Gemm")  # masks and residual sums span too wide a range

    def __init__(self, facts: Facts) -> None:
        self._text_column, self._pair_column = facts.get("text_column"), facts.get("pair_column")

    def baseline_augmentations(self, augment: dict[str, Any]) -> list[dict[str, Any]]:
        """Whole texts first: a part of one may not have its label."""
        whole = asdict(TextAugment())
        return [augment] if augment == whole or augment.keys() != whole.keys() else [whole, augment]

    def reporters(self, data: Dataset) -> list[Reporter]:
        return [TextReport(data)] if isinstance(data.val, TextSplit) else []

    def exported_inputs(self, spec: TextSpec, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        longest = int(inputs["attention_mask"].sum(1).max())
        return {name: part[:, spec.real_part(max(longest, 2))].contiguous() for name, part in inputs.items()}

    def input_form(self, preprocessing: dict[str, Any]) -> TextSpec:
        return TextSpec(**preprocessing)

    def candidates_named(self, role: str, name: str, context: CandidateContext) -> list[Candidate]:
        if role == "teacher":
            return [offers.named("teacher", name)]
        with downloading(name):
            config = quiet_transformers().AutoConfig.from_pretrained(name, **SAFELY)
        return offers.shortened(name, config.num_hidden_layers)

    def from_arguments(self, arguments: Sequence[str]) -> list[str | Path]:
        """A word that looks like a file's name is one, so that a misspelt name isn't classified."""

        def is_file(word: str) -> bool:
            return os.path.isfile(word) or (" " not in word and word.lower().endswith((*ENDINGS, ".txt")))  # noqa: PTH113

        return [Path(word) if is_file(word) else word for word in arguments]

    def to_predict(self, items: Sequence[Any]) -> tuple[list[str], Split]:
        """Items are texts, pairs of texts, or the `Path`s of files of them."""
        texts: list[Text] = []
        for item in items:
            parts = (item,) if isinstance(item, str) else item
            if isinstance(item, os.PathLike):
                texts += found_in(item, self._texts_in, "texts")
            elif isinstance(parts, list | tuple) and len(parts) in (1, 2) and all(isinstance(p, str) for p in parts):
                texts.append(Text(f"text {len(texts) + 1}", tuple(part.strip() for part in parts)))
            else:
                raise UserError(f"item {len(texts) + 1} is {item!r:.80}, which is no text, pair of texts or Path.")
        if blank := next((text for text in texts if not text.parts[0]), None):
            raise UserError(f"{blank.name} has no text.")
        return [text.shown for text in texts], TextSplit(texts, np.full(len(texts), -1))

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
        teacher: str = _MODEL,
        student: str = _MODEL,
    ) -> str:
        if not data.classes:
            raise UserError("the texts have no labels. Start from the `bert` recipe, whose teacher has classes.")
        epochs = int(np.clip(np.ceil(20_000 / len(data.train)), 2, 10))
        return "\n".join(
            [
                f"[data]\n{data_table}\n[teacher]",
                *model_lines({"use": "transformers_text", "model": teacher}),
                *line('adapt = "finetune"', "leave this out for a model that knows your classes"),
                "\n[student]",
                *model_lines({"use": "transformers_text", "model": student}),
                *line("layers = [1, 2, 3]", "half of its six", student == _MODEL),
                f"\n[train]\nepochs = {epochs}\nbatch_size = 32\nlr = 1e-4\n\n[loss]",
                *line("ce = { weight = 0.2 }", "the labels"),
                *line("hkd = { weight = 0.4 }", "the teacher's class probabilities"),
                *line(
                    "hidden = { weight = 0.3 }",
                    "its hidden states; needs the same tokenizer on both sides",
                    teacher == student,
                ),
                "",
            ]
        )
