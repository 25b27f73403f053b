from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from kdforge import UserError, suggest
from kdforge_plugins.datasets.columns import COMMON_NAMES, Column, LabelColumn, Names, Reader, has_column, tables_at
from kdforge_plugins.datasets.files import images_under
from kdforge_plugins.datasets.folder import split_folders
from kdforge_plugins.datasets.image_set import ImageDataset
from kdforge_plugins.datasets.labelled import refuse_marks
from kdforge_plugins.datasets.locate import Locator
from kdforge_plugins.datasets.rows import SPLITS, Row, some
from kdforge_plugins.datasets.sheet import Sheet, read_sheet
from kdforge_plugins.images.sources import File

_ENDINGS = (".csv", ".tsv")
IMAGE_NAMES = (
    ("path", "filepath", "imagepath", "imgpath"),
    ("file", "filename", "image", "imagefile", "imagename", "img", "fname"),
    ("imageid", "imgid"),
)
_NAMES: Names = {"image": (*IMAGE_NAMES, ("id",)), **COMMON_NAMES, "fold": (("fold", "kfold"),)}


@dataclass(eq=False, kw_only=True)
class Table(ImageDataset):
    """A CSV or TSV table with a row for each image: its file, its label, and perhaps a split, a fold or a group.

    An empty label makes the image unlabelled. Tables named after splits, such as `train.csv` and `val.csv`, are
    read together.
    """

    path: Annotated[Path, "the table, or the folder that holds it"]
    images: Annotated[Path | None, "the folder that the images are under; unset: the table's"] = None
    image_column: Column = None
    label_column: LabelColumn = None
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
        tables = tables_at(path, _ENDINGS)
        if path.is_file() or not tables:
            return 3 * bool(tables and path.suffix.lower() in _ENDINGS)
        for table in tables:
            with suppress(UserError):
                sheet = read_sheet(table, None, cls.encoding, rows=1)
                if all(has_column(sheet, _NAMES[role]) for role in ("image", "label")):
                    return 3
        with suppress(UserError):
            images = images_under(path)
            depth = 1 if split_folders(images) else 0
            return 2 * (len({parts[depth] for parts, _ in images if len(parts) > depth}) < 2)
        return 2

    def rows(self) -> list[Row]:
        reader = Reader(_NAMES, self, SPLITS)
        tables = reader.tables(self.path, _ENDINGS)
        locator = Locator(self.images or tables[0][0].parent)
        rows: dict[str, tuple[Row, str | None]] = {}
        for table, split in tables:
            self.console.note(f"Reading the labels in {table}")
            for place, row, fold in self._read(
                reader, read_sheet(table, self.separator, self.encoding), split, locator
            ):
                first, first_fold = rows.setdefault(row.source.name, (row, fold))
                if (first.label, first.split, first.group, first_fold) != (row.label, row.split, row.group, fold):
                    reader.faults.append(
                        f"{place}: {row.source.name} is listed again, with another label, split or group"
                    )
        reader.refuse_faults()
        self._validate_on_a_fold([pair for pair in rows.values() if pair[0].split == "train"], list(rows.values()))
        return [row for row, _ in rows.values()]

    def classes_of(self, train: list[Row], val: list[Row]) -> list[str]:
        if not self.class_order:
            refuse_marks(train + val)
        return super().classes_of(train, val)

    def _read(
        self, reader: Reader, sheet: Sheet, default_split: str, locator: Locator
    ) -> Iterator[tuple[str, Row, str | None]]:
        for place, split, cell in reader.rows(sheet, default_split):
            found = locator.find(cell["image"] or "", split, cell["label"])
            if len(found) == 1 or (not found and self.skip_damaged and cell["image"]):
                path = found[0] if found else str(locator.root / (cell["image"] or ""))
                yield place, Row(File(path), cell["label"], split, cell["group"]), cell["fold"]
            elif found:
                reader.faults.append(f'{place}: "{cell["image"]}" could be any of {some(found, 3)}')
            else:
                reader.faults.append(f'{place}: no image "{cell["image"] or ""}" under {locator.root}')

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
