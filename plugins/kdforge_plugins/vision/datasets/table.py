import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import Field

from kdforge import Reading, UserError, suggest
from kdforge_plugins.tables.archives import unpacked
from kdforge_plugins.tables.columns import (
    COMMON_NAMES,
    IMAGE_NAMES,
    Column,
    LabelColumn,
    Names,
    Reader,
    has_column,
    tables_at,
)
from kdforge_plugins.tables.contents import class_columns
from kdforge_plugins.tables.labelled import refuse_marks, refuse_scores_and_lists
from kdforge_plugins.tables.rows import SPLITS, Row, some
from kdforge_plugins.tables.table_file import ENDINGS, JSON_ENDINGS, TableFile, read_table
from kdforge_plugins.vision.datasets.image_set import ValuedImages
from kdforge_plugins.vision.datasets.survey import Survey
from kdforge_plugins.vision.images.sources import File

_PLAIN = (".csv", ".tsv")
_NAMES: Names = {"image": (*IMAGE_NAMES, ("id",)), **COMMON_NAMES, "fold": (("fold", "kfold"),)}


@dataclass(eq=False, kw_only=True)
class Table(ValuedImages):
    """A table or list with a row for each image: its file, its label, and perhaps a split, a fold or a group.

    An empty label makes the image unlabelled. Tables named after splits, such as `train.csv` and `val.csv`, are
    read together.
    """

    path: Annotated[Path, "the table, or the folder or archive that holds it"]
    images: Annotated[Path | None, "the folder that the images are under; unset: the table's"] = None
    tables: Annotated[tuple[str, ...], "of a folder's tables, those to read: names, or patterns with `*`"] = ()
    image_column: Column = None
    label_column: LabelColumn = None
    split_column: Column = None
    fold_column: Column = None
    group_column: Column = None
    fold: Annotated[int | str | None, "the fold to validate on; unset: the first"] = None
    separator: Annotated[str | None, Field(min_length=1, max_length=1), "unset: found from the first line"] = None
    encoding: str = "utf-8-sig"

    located_by = ("path", "val_path", "images")

    @classmethod
    def reading(cls, path: Path, options: Mapping[str, Any]) -> Reading:
        """A table beats the folders beside it if it plainly gives labels or splits, or if they show no classes."""
        path = unpacked(path)
        if path.is_file():
            is_other = path.suffix.lower() in (*ENDINGS, ".txt")
            return Reading(3 if path.suffix.lower() in _PLAIN or (is_other and _names_images(path, options)) else 0)
        survey, plain = Survey(path, options), tables_at(path, _PLAIN)
        keys = SimpleNamespace(**{f"{role}_column": None for role in _NAMES} | dict(options))
        if (plain or survey.table_files) and (
            keys.label_column or keys.image_column or options.get("tables") or cls.task_with(options) != cls.task
        ):
            return Reading(3)
        for table in plain:
            with suppress(UserError):
                table_file = read_table(table, None, cls.encoding, rows=1)
                if all(has_column(table_file, _NAMES[role]) for role in ("image", "label")):
                    return Reading(3)
        if not (plain or survey.table_files):
            return Reading(0)
        if not survey.folder_classes:
            return Reading(2)
        readings = (_against_folders(table_file, survey, keys) for table_file in survey.table_files.values())
        return max(readings, key=lambda reading: reading.fit, default=Reading(0))

    def rows(self) -> list[Row]:
        path, reader = unpacked(self.path), Reader(_NAMES, self, SPLITS, self.reads_plainly)
        survey = Survey(path if path.is_dir() else path.parent, vars(self))
        tables = reader.tables(path, self._candidates(path, survey))
        rows: dict[str, tuple[Row, str | None]] = {}
        for table, split in tables:
            for place, row, fold in self._read(reader, survey, table, split):
                first, first_fold = rows.setdefault(row.source.name, (row, fold))
                if self.labels == "several" and first.label and row.label:  # a row for each of an image's labels
                    first.label = row.label = json.dumps(json.loads(first.label) | json.loads(row.label))
                if (first.label, first.split, first.group, first_fold) != (row.label, row.split, row.group, fold):
                    reader.faults.append(
                        f"{place}: {row.source.name} is listed again, with another label, split or group"
                        + '. For several labels an image, set data.labels = "several"' * (not reader.faults)
                    )
        reader.refuse_faults()
        if path.is_dir() and not self.reads_plainly:
            in_folders = [] if self.has_values else _splits_in_folders(survey, [row for row, _ in rows.values()])
            rows |= {row.source.name: (row, None) for row in in_folders}
            unused = [str(file.relative_to(path)) for file in survey.side_files if file not in dict(tables)]
            if unlisted := [parts for parts, file in survey.locator.images if file not in rows]:
                unused.append(f"{len(unlisted):,} unlisted images, as in {'/'.join(unlisted[0]) or path}")
            if unused:
                self.console.note(f"Not using {some(unused)}.")
        self._validate_on_a_fold([pair for pair in rows.values() if pair[0].split == "train"], list(rows.values()))
        return [row for row, _ in rows.values()]

    def _candidates(self, path: Path, survey: Survey) -> list[Path]:
        """With no table that names images, the plain ones get the blame."""
        plain = tables_at(path, _PLAIN)
        if path.is_file() or self.reads_plainly:
            return plain
        if self.tables:
            if not (chosen := [file for file in survey.side_files if any(map(file.match, self.tables))]):
                names = [file.name for file in survey.side_files]
                raise UserError(f"matches no file in {path}. {suggest(self.tables[0], names)}", "tables")
            return chosen
        named = [table for table in plain if table.stem.lower() in SPLITS]
        return list(dict.fromkeys([*survey.table_files, *named])) if survey.table_files else plain

    def classes_of(self, train: list[Row], val: list[Row]) -> list[str]:
        if not (self.class_order or self.has_values):
            if not self.reads_plainly:
                refuse_scores_and_lists(train + val)
            refuse_marks(train + val)
        return super().classes_of(train, val)

    def _read(self, reader: Reader, survey: Survey, table: Path, split: str) -> Iterator[tuple[str, Row, str | None]]:
        table_file = (
            survey.table_files[table]
            if unpacked(self.path).is_dir() and table in survey.table_files
            else survey.table_file(table)
        )
        _find_image_column(reader, survey, table_file)
        if self.has_values:
            table_file = self.value_reader.with_one_column(table_file, reader, split)
        else:
            table_file = reader.with_labels_found(table_file, split)
        locator, takes_folders = survey.locator, not (self.reads_plainly or self.has_values)
        is_bare = len(table_file.header) == 1 and self.label_column is None and takes_folders
        in_folders = {place.path: place.label for place in survey.places} if is_bare and survey.folder_classes else {}
        for place, own_split, cell in reader.rows(table_file, split):
            found = locator.find(cell["image"] or "", own_split, cell["label"], self.images or table.parent)
            if len(found) == 1 or (not found and self.skip_damaged and cell["image"]):
                path = found[0] if found else str(locator.root / (cell["image"] or ""))
                yield (
                    place,
                    Row(File(path), in_folders.get(path, cell["label"]), own_split, cell["group"]),
                    cell["fold"],
                )
            elif found:
                reader.faults.append(f'{place}: "{cell["image"]}" could be any of {some(found, 3)}. Set data.images')
            else:
                reader.faults.append(f'{place}: no image "{cell["image"] or ""}" under {locator.root}')
        self.console.note(reader.describe(table_file) + " The labels are the folders." * bool(in_folders))

    def _validate_on_a_fold(
        self, training: list[tuple[Row, str | None]], everything: list[tuple[Row, str | None]]
    ) -> None:
        folds = defaultdict(list)
        for row, fold in training:
            if fold is not None:
                folds[fold.removesuffix(".0")].append(row)
        has_split = any(row.split == "val" for row, _ in everything)
        if self.context.scoring_everything:
            return
        if self.fold is None and (has_split or not folds or self.validation != "auto"):
            return
        if has_split:
            raise UserError("the table has a validation split already. Leave this out.", "fold")
        # A negative fold usually marks rows that are always trained on.
        chosen = (
            min(folds, key=lambda name: (name.startswith("-"), len(name), name))
            if self.fold is None
            else str(self.fold)
        )
        if chosen not in folds:
            raise UserError(f'the table has no fold "{chosen}". {suggest(chosen, folds)}'.strip(), "fold")
        self.console.note(f"Validating on fold {chosen}.")
        for row in folds[chosen]:
            row.split = "val"


def _names_images(table: Path, options: Mapping[str, Any]) -> bool:
    survey = Survey(table.parent, options)
    try:
        return bool(survey.image_columns(survey.table_file(table, rows=50)))
    except UserError:  # reading it will say why
        return table.suffix.lower() not in (".txt", *JSON_ENDINGS)


def _find_image_column(reader: Reader, survey: Survey, table_file: TableFile) -> None:
    """A column with a usual name that names no files, such as `id`, gives way to one that does."""
    if not reader.plainly and reader.options.image_column is None:
        found = survey.image_columns(table_file)
        if len(found) == 1 or (found and not has_column(table_file, _NAMES["image"])):
            reader.found["image"] = table_file.header[found[-1]]


def _against_folders(table_file: TableFile, survey: Survey, keys: Any) -> Reading:
    """Of a table that names images which lie in what could be class folders."""
    reader, name = Reader(_NAMES, keys, SPLITS), table_file.path.relative_to(survey.root)
    try:
        _find_image_column(reader, survey, table_file)
        table_file = reader.with_labels_found(table_file, split="")
        image, label = (reader.column(table_file, role, False) for role in ("image", "label"))
    except UserError:
        return Reading(1, f"labels from {name}, in the column that data.label_column names")
    gives_split = reader.split_of(table_file.path, survey.root) or reader.column(table_file, "split", False) is not None
    if gives_split or (label is not None and "label" not in reader.found):
        return Reading(3)
    columns = class_columns(table_file, reader.unused(table_file)) if label is None else [label]
    folders = {place.path: place.label for place in survey.places}
    files = [
        survey.locator.find(cells[image or 0], "train", None, table_file.path.parent) for _, cells in table_file.rows
    ]
    for column in columns:
        pairs = {
            (folders.get(found[0]), cells[column])
            for found, (_, cells) in zip(files, table_file.rows, strict=True)
            if found
        }
        if len(pairs) == len(dict(pairs)) == len({value for _, value in pairs}):  # it says what the folders do
            return Reading(0)
    names = some((f'"{table_file.header[column]}"' for column in columns), 5)
    return Reading(1, f"labels from {name}, with data.label_column among {names}") if columns else Reading(0)


def _splits_in_folders(survey: Survey, listed: list[Row]) -> list[Row]:
    """The class folders of any split that no table covers."""
    names, splits = {row.source.name for row in listed}, {row.split for row in listed}
    splits |= {place.split for place in survey.places if place.path in names}
    return [Row(File(path), label, split) for path, split, label in survey.places if label and split not in splits]
