"""What lies in a folder of images besides the images: the tables and lists that name them."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from kdforge import UserError
from kdforge_plugins.tables.columns import is_predictions, is_submission
from kdforge_plugins.tables.files import files_under, is_litter
from kdforge_plugins.tables.layout import Place, classes_in_names, is_class_folder, layout_of
from kdforge_plugins.tables.table_file import ENDINGS, TableFile, read_any, read_lines
from kdforge_plugins.vision.datasets.files import PICTURE_ENDINGS
from kdforge_plugins.vision.datasets.locate import Locator

_OTHER_FORMATS = (".mat", ".npy", ".npz", ".pkl", ".h5", ".xml", ".yaml")
_MOST_IN_FOLDER = 30  # more belong to single images
_SAMPLED_ROWS, _SNIFFED_BYTES = 50, 2**20
_NAME = rf".*(?i:{'|'.join(map(re.escape, PICTURE_ENDINGS))})"


def side_files(root: Path) -> list[Path]:
    """Those that could hold labels, at the top or one folder down. A folder that only wraps the rest doesn't count."""

    def entries(folder: Path) -> list[Path]:
        with suppress(OSError):
            names = (name for name in sorted(os.listdir(folder)) if not name.lower().endswith(PICTURE_ENDINGS))  # noqa: PTH208
            return [folder / name for name in names if not is_litter(name)]
        return []

    def files(listed: list[Path]) -> list[Path]:
        own = [file for file in listed if file.suffix.lower() in (*ENDINGS, ".txt", *_OTHER_FORMATS) and file.is_file()]
        return (
            [file for file in own if not (is_predictions(file) or is_submission(file))]
            if len(own) <= _MOST_IN_FOLDER
            else []
        )

    found, folders = [], [root]
    for depth in range(3):
        listed = [entries(folder) for folder in folders]
        found += [file for each in listed for file in files(each)]
        if depth and len(folders) > 1:
            break
        folders = [entry for each in listed for entry in each if entry.is_dir()]
    return found


class Survey:
    """`options` are the data set's keys, as far as they are known."""

    def __init__(self, root: Path, options: Mapping[str, Any]) -> None:
        self.root, self._options = root, options
        images = options.get("images")
        self.locator = Locator(Path(images) if images and Path(images).is_dir() else root)

    @cached_property
    def side_files(self) -> list[Path]:
        return side_files(self.root)

    @cached_property
    def places(self) -> list[Place]:
        """What the folders alone would say. Empty if that isn't plain."""
        with suppress(UserError):
            return layout_of(
                self.locator.images, self._options.get("class_level"), self._options.get("exclude", ())
            ).places
        return []

    @cached_property
    def folder_classes(self) -> list[str]:
        classes = sorted({place.label for place in self.places if place.label})
        return classes if len(classes) > 1 else []

    def classes_in_names(self) -> list[str]:
        """Of the training images, where the folders give none."""
        pictures = (parts for parts, path in files_under(self.root) if path.lower().endswith(PICTURE_ENDINGS))
        if (
            is_class_folder(next(pictures, ())) or self.folder_classes
        ):  # the first file spares most data a whole listing
            return []
        return classes_in_names(place.path for place in self.places if place.split == "train")

    @cached_property
    def table_files(self) -> dict[Path, TableFile]:
        """The tables and lists in which a column names images."""
        table_files = {}
        for file in self.side_files:
            with suppress(UserError):
                if file.suffix.lower() in (*ENDINGS, ".txt") and self.image_columns(
                    self.table_file(file, _SAMPLED_ROWS)
                ):
                    table_files[file] = self.table_file(file)
        return table_files

    def unread(self) -> list[str]:
        """Files that may well hold labels, in a form that no reader takes."""

        def may_label(file: Path) -> bool:
            if file.suffix.lower() not in (".txt", ".json", ".xml", ".yaml", ".jsonl"):
                return True
            with file.open("rb") as opened:
                words = re.findall(r"[^\s\"'<>,;:]+", opened.read(_SNIFFED_BYTES).decode(errors="replace"))
            return len({word for word in words if re.fullmatch(_NAME, word) and self.locator.knows(word)}) > 3

        unread = (file for file in self.side_files if file not in self.table_files and may_label(file))
        return [str(file.relative_to(self.root)) for file in unread]

    def table_file(self, path: Path, rows: int | None = None) -> TableFile:
        """The columns of a table with no header are named 1, 2 and so on."""
        separator, encoding = self._options.get("separator"), self._options.get("encoding", "utf-8-sig")
        table_file = None
        if path.suffix.lower() in (".txt", ".csv", ".tsv") and not separator:
            table_file = self._as_list(read_lines(path, encoding, ""), rows)
        table_file = table_file or read_any(path, separator, encoding, rows)
        if not (
            table_file.rows and any(self.locator.knows(table_file.header[at]) for at in self.image_columns(table_file))
        ):
            return table_file
        numbers = [str(number) for number in range(1, len(table_file.header) + 1)]
        return TableFile(
            path, numbers, [(table_file.rows[0][0] - 1, table_file.header), *table_file.rows], is_headerless=True
        )

    def _as_list(self, lines: TableFile, rows: int | None) -> TableFile | None:
        """None unless it is parted by spaces, which names and labels may hold too."""
        listed = [(number, line) for number, (line,) in lines.rows if not line.startswith("#")][:rows]
        if not listed or re.search("[,;\t|]", listed[0][1]):
            return None
        if lines.path.suffix.lower() != ".txt" and not re.match(_NAME, listed[0][1]):
            return None
        split = [(number, _cells_of(line)) for number, line in listed]
        width = max(len(cells) for _, cells in split)
        (_, header), *rest = ((number, cells + [""] * (width - len(cells))) for number, cells in split)
        return TableFile(lines.path, header, rest)

    def image_columns(self, table_file: TableFile) -> list[int]:
        """Those whose cells mostly name different images. Names with an ending beat bare ones, which may be numbers."""
        sample = [cells for _, cells in table_file.rows[:_SAMPLED_ROWS]]
        known = [{cell for cell in column if self.locator.knows(cell)} for column in zip(*sample, strict=True)]
        found = [number for number, cells in enumerate(known) if 2 * len(cells) > len(sample)]
        with_endings = [number for number in found if re.fullmatch(_NAME, min(known[number]))]
        return with_endings or [number for number in found if len(known[number]) == max(map(len, known))]


def _cells_of(line: str) -> list[str]:
    if numbered := re.fullmatch(rf"(\d+)\s+({_NAME})", line):
        return list(numbered.groups())
    name, rest = re.fullmatch(rf"({_NAME}|\S+)(?:\s+(.*))?", line).groups("")  # type: ignore[union-attr]
    return [name, *(rest.split() if re.fullmatch(r"[-\d.\s]*", rest) else [rest])]
