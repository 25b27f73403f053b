import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from kdforge import UserError
from kdforge_plugins.tables.archives import unpacked
from kdforge_plugins.tables.arrow import cells_of, has_parquet, parts_of
from kdforge_plugins.tables.columns import (
    COMMON_NAMES,
    IMAGE_NAMES,
    PLAIN_ENDINGS,
    Column,
    LabelColumn,
    Names,
    Reader,
    has_column,
    tables_at,
)
from kdforge_plugins.tables.contents import text_columns
from kdforge_plugins.tables.labelled import refuse_marks, refuse_scores_and_lists
from kdforge_plugins.tables.rows import SPLITS_WITH_DEV, UNLABELLED, Row, some, split_in_name
from kdforge_plugins.tables.table_file import ENDINGS, TableFile, read_any, read_lines
from kdforge_plugins.tables.valued import ValuedDataset
from kdforge_plugins.text.split import Text, TextAugment, TextSplit
from kdforge_plugins.vision.datasets.files import starts_with_images

_SPLITS = SPLITS_WITH_DEV | {name: name for name in UNLABELLED}
_TOTAL = r"((grand |sub ?)?totals?|sum|count|mean|average):?"
NAMES: Names = {
    "text": (
        ("sentence1", "text1", "question1", "premise"),
        ("text", "sentence", "question", "review", "content", "document", "comment", "message", "tweet", "body"),
    ),
    "pair": (("sentence2", "text2", "question2", "hypothesis", "textpair"),),
    **COMMON_NAMES,
    "label": (*COMMON_NAMES["label"], ("sentiment", "intent", "topic")),
}


@dataclass(eq=False, kw_only=True)
class TextTable:
    """How a file of texts is read."""

    names: ClassVar[Names] = NAMES

    text_column: Column = None
    pair_column: Annotated[str | None, 'the second text of a pair; unset: found by its usual names; "": none'] = None
    label_column: LabelColumn = None
    split_column: Column = None
    group_column: Column = None
    separator: Annotated[str | None, Field(min_length=1, max_length=1), "unset: found from the first line"] = None
    encoding: str = "utf-8-sig"

    def table_file(self, path: Path, rows: int | None = None) -> TableFile:
        ending = path.suffix.lower()
        if ending == ".txt" and not self.separator:
            return read_lines(path, self.encoding, self.text_column or "text")
        return read_any(path, self.separator or ("\t" if ending == ".tsv" else None), self.encoding, rows)

    def rows_of(self, table_file: TableFile, split: str, reader: Reader | None = None) -> list[Row]:
        reader = reader or Reader(self.names, self, _SPLITS, plainly=True)
        rows = []
        for place, own_split, cell in reader.rows(table_file, split):
            parts = (cell["text"] or "", *([cell["pair"]] if cell["pair"] else []))
            # Whole numbers are saved as 1.0 from a column that has gaps.
            label = cell["label"] and re.sub(r"^(-?\d+)\.0$", r"\1", cell["label"])
            rows.append(Row(Text(place, parts), label, own_split, cell["group"]))
        reader.refuse_faults()
        return rows


@dataclass(eq=False, kw_only=True)
class Texts(TextTable, ValuedDataset):
    """Texts, or pairs of texts, with their labels: in CSV, TSV, JSON, .xlsx or Parquet, or on the Hugging Face hub.

    An empty label makes a row unlabelled. Files named after splits, such as `train.csv` and `dev.csv`, are read
    together. Parquet and the hub need `kdforge[datasets]`.
    """

    task, noun = "text_classification", "texts"
    located_by = ("path", "val_path", "name", "config")
    other_tasks = {"several": "text_multilabel", "numbers": "text_regression"}  # noqa: RUF012

    path: Annotated[Path | None, "a file, or the folder that holds the files"] = None
    name: Annotated[str | None, "on the hub"] = None
    config: Annotated[str | None, "the hub data set's configuration"] = None
    unlabelled: Annotated[Path | None, "more training texts: a table, or a .txt file with one on each line"] = None
    augment: TextAugment = TextAugment()

    @classmethod
    def fits(cls, path: Path) -> float:
        """Better than a table of images only if it names texts, and nothing points to images."""
        path = unpacked(path)
        for table in tables_at(path, ENDINGS):
            with suppress(UserError):
                table_file = TextTable().table_file(table, rows=50) if table.suffix.lower() in ENDINGS else None
                if table_file and _holds_texts(table_file) and not has_column(table_file, IMAGE_NAMES):
                    return 0.5 if starts_with_images(table.parent) else 4
        if path.is_file():
            return 0.5 * (path.suffix.lower() in (*ENDINGS, ".txt", ".parquet"))
        return 0.5 * bool(tables_at(path, ENDINGS) or has_parquet(path))

    def rows(self) -> list[Row]:
        self._names: list[str] = []
        rows, reader = [], Reader(self.names, self, _SPLITS, self.reads_plainly)
        for table_file, split in self._table_files(reader):
            table_file = self._with_columns_found(reader, table_file, split)
            rows += self.rows_of(table_file, split, reader)
            self.console.note(reader.describe(table_file))
            if split == "train" or not self.facts:  # so that `predict` reads a table's same columns
                columns = {f"{role}_column": reader.column(table_file, role, False) for role in ("text", "pair")}
                self.facts = {
                    key: "" if number is None else table_file.header[number] for key, number in columns.items()
                }
        return rows

    def _with_columns_found(self, reader: Reader, table_file: TableFile, split: str) -> TableFile:
        """The first table settles which columns hold texts."""
        if self.reads_plainly:
            return table_file
        unused = [at for at in reader.unused(table_file) if table_file.header[at] not in self.label_columns]
        texts = [] if self.facts else text_columns(table_file, unused)
        roles = [role for role in ("text", "pair") if getattr(self, f"{role}_column") is None]
        roles = [role for role in roles if reader.column(table_file, role, False) is None]
        if roles and len(texts) > len(roles):
            names = some(f'"{table_file.header[number]}"' for number in texts)
            raise UserError(
                f'{names} in {table_file.path} could each be the {roles[0]}. Name one here, or "".',
                f"{roles[0]}_column",
            )
        reader.found |= {role: table_file.header[number] for role, number in zip(roles, texts, strict=False)}
        if self.has_values:
            return self.value_reader.with_one_column(table_file, reader, split)
        return reader.with_labels_found(table_file, split)

    def _table_files(self, reader: Reader) -> Iterator[tuple[TableFile, str]]:
        path = self.path and unpacked(self.path)
        if path and not self.name and not (has_parquet(path) if path.is_dir() else path.suffix.lower() == ".parquet"):
            every = tables_at(path, PLAIN_ENDINGS if self.reads_plainly else ENDINGS)
            tables = reader.tables(path, [table for table in every if self._is_candidate(table)] or every)
            if unused := [table.name for table in every if table not in dict(tables)]:
                self.console.note(f"Not using {some(unused)}.")
            yield from ((self.table_file(table), split) for table, split in tables)
        else:
            for name, part in parts_of(self.name, self.config, path, self.console, self.reads_plainly):
                yield self._table_of(name, part, reader), split_in_name(name, _SPLITS) or "train"

    def _is_candidate(self, table: Path) -> bool:
        """A .json file may be anything, such as a data set's description."""
        with suppress(UserError):
            return table.suffix.lower() != ".json" or _holds_texts(self.table_file(table, rows=50))
        return bool(split_in_name(table.stem, _SPLITS))

    def _table_of(self, name: str, part: Any, reader: Reader) -> TableFile:
        table_file = TableFile(Path(name), list(part.features), [])
        columns = [[""] * len(part)] * len(table_file.header)
        roles = {reader.column(table_file, role, needs_labels=False): role for role in self.names}
        for number, (column, feature) in enumerate(part.features.items()):
            names = getattr(feature, "names", None)
            if number in roles or names or self.has_values or "string" in getattr(feature, "dtype", ""):
                columns[number] = cells_of(part, column)
            if names and roles.get(number) == "label" and not self.has_values:
                self._names = self._names or names
        table_file.rows.extend(enumerate(map(list, zip(*columns, strict=True))))
        return table_file

    def id_of(self, source: Text) -> str:
        """By the text, since rows move when a table is edited."""
        return f"id-{source.content.hex()[:16]}"

    def declared_classes(self) -> list[str]:
        return self._names

    def classes_of(self, train: list[Row], val: list[Row]) -> list[str]:
        """A mark for a missing value, or a row of totals, must not pass for a class."""
        if self.class_order or self.class_names or self._names or self.has_values:
            return super().classes_of(train, val)
        if not self.reads_plainly:
            refuse_scores_and_lists(train + val)
        classes = super().classes_of(train, val)
        refuse_marks(train + val, any_word=True)
        counts = Counter(row.label for row in train + val)
        for row in train + val:
            if row.label and counts[row.label] == 1 and re.fullmatch(_TOTAL, row.source.parts[0].casefold() or "total"):
                raise UserError(f'{row.source.name} is a row of totals, and "{row.label}" no class. Remove it.', "path")
        counts = Counter(row.label for row in train)
        if lone := [f'"{row.label}" ({row.source.name})' for row in train if row.label and counts[row.label] == 1]:
            self.console.warn(f"these classes have only one training text: {some(lone)}.")
        return classes

    def extra_rows(self, listed: list[Row]) -> list[Row]:
        if self.unlabelled and not self.unlabelled.is_file():
            raise UserError(f"{self.unlabelled} is a folder. Name one file of texts.", "unlabelled")
        return self.rows_of(self.table_file(self.unlabelled), UNLABELLED[0]) if self.unlabelled else []

    def scanned(self, sources: list[Text]) -> list[bytes | str]:
        return [text.hashed() for text in sources]

    def new_split(self, sources: list[Text], labels: np.ndarray, contents: str, training: bool) -> TextSplit:
        return TextSplit(sources, labels, contents, self.augment if training else TextAugment(), self.seed)


def _holds_texts(table_file: TableFile) -> bool:
    return has_column(table_file, NAMES["text"]) or bool(text_columns(table_file, range(len(table_file.header))))
