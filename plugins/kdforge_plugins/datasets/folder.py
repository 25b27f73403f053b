from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from kdforge import UserError
from kdforge_plugins.datasets.base import RowDataset
from kdforge_plugins.datasets.files import images_under
from kdforge_plugins.datasets.image_set import ImageDataset
from kdforge_plugins.datasets.rows import SPLITS, UNLABELLED, Row, some
from kdforge_plugins.images.sources import File

Listing = list[tuple[tuple[str, ...], str]]


@dataclass(eq=False, kw_only=True)
class Folder(ImageDataset):
    """Images in a folder for each class, with or without `train`, `val` and `test` folders above those.

    Images outside any class folder, or in one named `unlabelled`, have no label.
    """

    path: Annotated[Path, "the folder"]

    @classmethod
    def fits(cls, path: Path) -> int:
        return int(path.is_dir())

    def rows(self) -> list[Row]:
        return rows_in_folders(self.path, images_under, File, self)


def rows_in_folders(
    folder: Path, find: Callable[[Path], Listing], source_at: Callable[[str], Any], data: RowDataset
) -> list[Row]:
    """A row for each sample that `find` lists, with the split and the label that its folders say."""
    if not folder.is_dir():
        raise UserError(f"{folder} is a file, and this data set reads a folder.", "path")
    found = find(folder)
    if not found:
        raise UserError(f"{folder} holds no {data.noun}.", "path")
    splits = split_folders(found)
    if not splits:
        return [Row(source_at(path), _label(parts)) for parts, path in found]
    if others := sorted({parts[0] if parts else Path(path).name for parts, path in found} - splits.keys()):
        data.console.note(f"Not using {some(others)}: outside the splits.")
    return [
        Row(source_at(path), None if parts[0].lower() in UNLABELLED else _label(parts[1:]), splits[parts[0]])
        for parts, path in found
        if parts and parts[0] in splits
    ]


def _label(parts: tuple[str, ...]) -> str | None:
    return parts[0] if parts and parts[0].lower() not in UNLABELLED else None


def split_folders(images: Listing) -> dict[str, str]:
    """The top folders that are splits, with what each is. Empty if they are classes, one of which may be "train"."""
    tops = sorted({parts[0] for parts, _ in images if parts})
    splits = {top: SPLITS[top.lower()] for top in tops if top.lower() in SPLITS}
    extra = {top: "train" for top in tops if top.lower() in UNLABELLED}
    others = [top for top in tops if top not in splits | extra]
    nested = any(len(parts) > 1 and parts[0] in splits for parts, _ in images)
    if not splits or (others and len(splits) == 1 and not nested):
        return {}
    if others and (len(splits) == 1 or not nested):
        raise UserError(
            f"can't tell whether {some(splits)} beside {some(others)} are splits or classes. "
            "Put all classes under train/, or move the other folders away.",
            "path",
        )
    for split in set(splits.values()):
        if len(names := [top for top in splits if splits[top] == split]) > 1:
            raise UserError(f"{' and '.join(names)} both name the {split} split. Keep one.", "path")
    return splits | extra
