import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from kdforge import UserError, require, suggest
from kdforge_plugins.tables.archives import is_shard
from kdforge_plugins.tables.arrow import cells_of, has_parquet, parts_of
from kdforge_plugins.tables.contents import kind_of, misread
from kdforge_plugins.tables.files import files_under, stamp_of
from kdforge_plugins.tables.rows import SPLITS_WITH_DEV, UNLABELLED, Row, some, split_in_name
from kdforge_plugins.vision.datasets.files import is_image
from kdforge_plugins.vision.datasets.image_set import ValuedImages
from kdforge_plugins.vision.images.decode import BadImage
from kdforge_plugins.vision.images.sources import Source

_LABEL_NAMES = ("label", "labels", "fine_label", "cls", "class", "category", "target")


class _Cell(Source):
    """An encoded image in a memory-mapped Arrow table."""

    __slots__ = ("_column", "_row", "_table", "_version", "name")

    def __init__(self, table: Any, column: str, row: int, name: str, version: str) -> None:
        self._table, self._column, self._row, self.name, self._version = table, column, row, name, version

    def stamp(self) -> str:
        return f"{self._version}:{self._row}"

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        cell = self._table.fast_slice(self._row, 1).column(self._column)[0].as_py()
        encoded = cell.get("bytes") if isinstance(cell, dict) else cell
        if not encoded:
            raise BadImage("the row holds no image bytes")
        yield io.BytesIO(encoded)


@dataclass(eq=False, kw_only=True)
class HuggingFace(ValuedImages):
    """A Hugging Face data set by its hub name, or local Parquet files or WebDataset shards. Needs `kdforge[datasets]`.

    A local file's split is read from its name or its folder's, as in `train-00001.parquet`.
    """

    name: Annotated[str | None, "on the hub"] = None
    config: Annotated[str | None, "the hub data set's configuration"] = None
    path: Annotated[Path | None, "a .parquet or .tar file, or a folder of them"] = None
    image_column: Annotated[str | None, "unset: the one column of images"] = None
    label_column: Annotated[str | None, 'unset: found by its usual names; "": there are no labels'] = None

    located_by = ("path", "val_path", "name", "config")

    @classmethod
    def fits(cls, path: Path) -> int:
        """Shards at the top or one folder down. An archive beside loose images is more likely their backup."""
        if path.is_file():
            return 3 * (path.suffix.lower() == ".parquet" or (path.suffix.lower() == ".tar" and is_shard(path)))
        if has_parquet(path):
            return 3
        has_shards = any(next(path.glob(f"{depth}*.tar"), None) for depth in ("", "*/"))
        return 3 * (has_shards and not any(is_image(file) for _, file in files_under(path)))

    def rows(self) -> list[Row]:
        self._library = require("datasets", "datasets")
        self._names: list[str] = []
        return [
            row
            for name, part in parts_of(self.name, self.config, self.path, self.console, self.reads_plainly)
            for row in self._rows_of(part, name, split_in_name(name, SPLITS_WITH_DEV) or "train")
        ]

    def _rows_of(self, part: Any, name: str, split: str) -> list[Row]:
        features, schema = part.features, part.data.schema
        encoded = [c for c in features if re.match(r"(large_)?binary|struct<.*\bbytes: ", str(schema.field(c).type))]
        pictures = [column for column in features if isinstance(features[column], self._library.Image)] or encoded
        image = _column("image_column", self.image_column, pictures, features)
        usual = [column for column in features if column.lower() in _LABEL_NAMES]
        classed = [column for column in features if isinstance(features[column], self._library.ClassLabel)]
        others = [column for column in features if column != image and not column.startswith("__")]
        labels: list[str | None] = [None] * len(part)
        if self.label_column != "" and name.lower() not in UNLABELLED and (others or self.label_column):
            columns = [_column("label_columns", column, [], features) for column in self.label_columns]
            columns = columns or [
                _column("label_column", self.label_column, usual or classed or others * self.has_values, features)
            ]
            if self.has_values:
                cells = [list(row) for row in zip(*(cells_of(part, column) for column in columns), strict=True)]
                labels = self.value_reader.read(columns, cells, [f"{name}, row {row}" for row in range(len(part))])
            else:
                names = getattr(features[columns[0]], "names", None)
                labels = self._labels(part.data.column(columns[0]).to_pylist(), names)
        files = _file_names(part.data, image)
        version = (
            f"{part._fingerprint}:{[stamp_of(Path(file['filename']).stat()) for file in part.cache_files]}:{image}"
        )
        return [
            Row(_Cell(part.data, image, row, f"{name}, row {row}{os.sep}{files[row] or row}", version), label, split)
            for row, label in enumerate(labels)
        ]

    def _labels(self, values: list[Any], names: list[str] | None) -> list[str | None]:
        """By the library's convention, a negative number is no label."""
        if kind := kind_of(values):
            raise misread(f"the labels, such as {next(filter(None, values), None)!r:.60}, are no classes.", kind)
        if not all(isinstance(value, int | str | None) for value in values):
            raise UserError("should name a column of whole numbers or text, with one label a row.", "label_column")
        values = [None if value == "" or (isinstance(value, int) and value < 0) else value for value in values]
        if names:
            self._names += [name for name in names if name not in self._names]
        return [None if value is None else names[value] if names else str(value) for value in values]

    def declared_classes(self) -> list[str]:
        return self._names


def _column(option: str, given: str | None, candidates: list[str], columns: Any) -> str:
    if given and given not in columns:
        raise UserError(f'there is no column "{given}". {suggest(given, columns)}', option)
    if not given and len(candidates) != 1:
        raise UserError(f"can't tell which column that is. Name one of {some(candidates or columns)}.", option)
    return given or candidates[0]


def _file_names(table: Any, image: str) -> list[str | None]:
    """The names that the images had as files, where the table kept them."""
    column = table.column(image)
    if "path: " not in str(column.type):
        return [None] * len(column)
    return [name for chunk in column.chunks for name in chunk.field("path").to_pylist()]
