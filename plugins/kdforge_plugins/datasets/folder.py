from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from kdforge import UserError
from kdforge_plugins.datasets.base import ImageDataset
from kdforge_plugins.datasets.files import images_under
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
        if not self.path.is_dir():
            raise UserError(f"{self.path} is a file, and this data set reads a folder.", "path")
        images = images_under(self.path)
        if not images:
            raise UserError(f"{self.path} holds no images.", "path")
        splits = split_folders(images)
        if not splits:
            rows = [Row(File(path), _label(parts)) for parts, path in images]
        else:
            rows = [
                Row(File(path), None if parts[0].lower() in UNLABELLED else _label(parts[1:]), splits[parts[0]])
                for parts, path in images
                if parts and parts[0] in splits
            ]
            if others := sorted({parts[0] if parts else Path(path).name for parts, path in images} - splits.keys()):
                self.console.note(f"Not using {some(others)}: outside the splits.")
        return rows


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
