from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from kdforge import UserError, suggest
from kdforge_plugins.datasets.base import ImageDataset
from kdforge_plugins.datasets.files import images_under, is_litter
from kdforge_plugins.datasets.folder import split_folders
from kdforge_plugins.datasets.locate import Locator
from kdforge_plugins.datasets.rows import SPLITS, UNLABELLED, Row, some
from kdforge_plugins.datasets.sheet import Sheet, plain_name, read_sheet
from kdforge_plugins.images.sources import File

_ENDINGS = (".csv", ".tsv")
# For each role, the usual column names. One from an earlier tuple wins; two from the same one are ambiguous.
_NAMES = {
    "image": (
        ("path", "filepath", "imagepath", "imgpath"),
        ("file", "filename", "image", "imagefile", "imagename", "img", "fname"),
        ("imageid", "imgid"),
        ("id",),
    ),
    "label": (("label", "labels", "class", "classname", "category", "target"),),
    "split": (("split", "subset", "set", "partition"),),
    "fold": (("fold", "kfold"),),
    "group": (("group", "groupid"),),
}
Column = Annotated[str | None, "unset: found by its usual names"]


@dataclass(eq=False, kw_only=True)
class Table(ImageDataset):
    """A CSV or TSV table with a row for each image: its file, its label, and perhaps a split, a fold or a group.

    An empty label makes the image unlabelled. Tables named after splits, such as `train.csv` and `val.csv`, are
    read together.
    """

    path: Annotated[Path, "the table, or the folder that holds it"]
    images: Annotated[Path | None, "the folder that the images are under; unset: the table's"] = None
    image_column: Column = None
    label_column: Annotated[str | None, 'unset: found by its usual names; "": there are no labels'] = None
    split_column: Column = None
    fold_column: Column = None
    group_column: Column = None
    fold: Annotated[int | str | None, "the fold to validate on; unset: the first"] = None
    separator: Annotated[str | None, Field(min_length=1, max_length=1), "unset: found from the first line"] = None
    encoding: str = "utf-8-sig"

    located_by = ("path", "images")

    @classmethod
    def fits(cls, path: Path) -> int:
        """A table beats the folders beside it if it names images and labels, or if they show no classes."""
        tables = _tables_at(path)
        if path.is_file() or not tables:
            return 3 * bool(tables and path.suffix.lower() in _ENDINGS)
        for table in tables:
            with suppress(UserError):
                header = {plain_name(name) for name in read_sheet(table, None, cls.encoding, rows=1).header}
                if all(header & {name for names in _NAMES[role] for name in names} for role in ("image", "label")):
                    return 3
        with suppress(UserError):
            images = images_under(path)
            depth = 1 if split_folders(images) else 0
            return 2 * (len({parts[depth] for parts, _ in images if len(parts) > depth}) < 2)
        return 2

    def rows(self) -> list[Row]:
        tables = _tables_at(self.path)
        by_split = [table for table in tables if table.stem.lower() in SPLITS]
        if not tables or (len(tables) > 1 and not by_split):
            found = f"several tables ({some(table.name for table in tables)})" if tables else "no .csv or .tsv table"
            raise UserError(f"{self.path} holds {found}. Give the path of the one with the labels.", "path")
        locator = Locator(self.images or tables[0].parent)
        self._faults: list[str] = []
        rows: dict[str, tuple[Row, str | None]] = {}
        for table in by_split or tables:
            self.console.note(f"Reading the labels in {table}")
            split = SPLITS[table.stem.lower()] if len(by_split) > 1 else "train"
            for place, row, fold in self._read(read_sheet(table, self.separator, self.encoding), split, locator):
                first, first_fold = rows.setdefault(row.source.name, (row, fold))
                if (first.label, first.split, first.group, first_fold) != (row.label, row.split, row.group, fold):
                    self._faults.append(
                        f"{place}: {row.source.name} is listed again, with another label, split or group"
                    )
        if self._faults:
            listing = some((f"\n  {fault}" for fault in self._faults), 100).replace(", \n", "\n")
            raise UserError(f"{len(self._faults):,} of the rows can't be used.{listing}", "path")
        self._validate_on_a_fold([pair for pair in rows.values() if pair[0].split == "train"], list(rows.values()))
        return [row for row, _ in rows.values()]

    def _read(self, sheet: Sheet, default_split: str, locator: Locator) -> Iterator[tuple[str, Row, str | None]]:
        columns = {role: self._column(sheet, role) for role in _NAMES}
        unknown = [name for number, name in enumerate(sheet.header) if name and number not in columns.values()]
        lacks_labels = columns["label"] is None and self.label_column is None and unknown and default_split != "test"
        if columns["image"] is None or lacks_labels:
            role = "image" if columns["image"] is None else "label"
            raise UserError(
                f"can't tell which column of {sheet.path} holds the {role}s. Name it here. The header must be "
                f"the first row, which has {some(map(repr, sheet.header))}.",
                f"{role}_column",
            )
        for number, cells in sheet.rows:
            place = f"{sheet.path.name}, row {number}"
            cell = {role: None if column is None else cells[column] or None for role, column in columns.items()}
            written = (
                cell["split"] or (default_split if columns["split"] is None or not cell["label"] else "")
            ).lower()
            split = "train" if written in UNLABELLED else SPLITS.get(written)
            if split is None:
                self._faults.append(f'{place}: the split "{written}" is none of {", ".join(SPLITS)}')
                continue
            found = locator.find(cell["image"] or "", split, cell["label"])
            if len(found) == 1 or (not found and self.skip_damaged and cell["image"]):
                path = found[0] if found else str(locator.root / (cell["image"] or ""))
                yield (
                    place,
                    Row(File(path), None if written in UNLABELLED else cell["label"], split, cell["group"]),
                    cell["fold"],
                )
            elif found:
                self._faults.append(f'{place}: "{cell["image"]}" could be any of {some(found, 3)}')
            else:
                self._faults.append(f'{place}: no image "{cell["image"] or ""}" under {locator.root}')

    def _column(self, sheet: Sheet, role: str) -> int | None:
        option, header = f"{role}_column", [plain_name(name) for name in sheet.header]
        given = getattr(self, option)
        for names in _NAMES[role] if given is None else [(plain_name(given),)] if given else []:
            found = [number for number, name in enumerate(header) if name in names]
            if len(found) > 1:
                both = " and ".join(f'"{sheet.header[number]}"' for number in found)
                raise UserError(f"{both} in {sheet.path} could each be the {role}. Name one here.", option)
            if found:
                return found[0]
        if given:
            raise UserError(f'{sheet.path} has no column "{given}". {suggest(given, sheet.header)}', option)
        return None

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


def _tables_at(path: Path) -> list[Path]:
    """What `kdforge predict` wrote is no table of labels, though it looks like one."""
    if path.is_file():
        return [path]
    files = (file for file in sorted(path.iterdir()) if file.suffix.lower() in _ENDINGS and file.is_file())
    return [file for file in files if not is_litter(file.name) and not _is_predictions(file)]


def _is_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).rstrip().endswith(b"path,label,confidence")
