from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from kdforge import Reading, UserError
from kdforge_plugins.tables.archives import is_archive, unpacked
from kdforge_plugins.tables.class_names import described
from kdforge_plugins.tables.dataset import RowDataset
from kdforge_plugins.tables.layout import Level, Listing, layout_of, top_level_layout
from kdforge_plugins.tables.rows import Row, labels_of, some
from kdforge_plugins.tables.table_file import plain_name
from kdforge_plugins.vision.datasets.files import images_under, in_common_formats
from kdforge_plugins.vision.datasets.image_set import ImageDataset
from kdforge_plugins.vision.datasets.survey import Survey, side_files
from kdforge_plugins.vision.images.sources import File


@dataclass(eq=False, kw_only=True)
class InFolders(RowDataset):
    """Samples whose folders give their splits and classes."""

    path: Annotated[Path, "the folder, or a .zip or .tar of it"]
    exclude: Annotated[tuple[str, ...], "names of folders to leave out"] = ()

    def rows_in_folders(
        self, find: Callable[[Path], Listing], source_at: Callable[[str], Any], level: Level
    ) -> list[Row]:
        """A row for each sample that `find` lists."""
        folder = unpacked(self.path)
        if not folder.is_dir():
            raise UserError(f"{folder} is a file, and this data set reads a folder.", "path")
        if not (found := find(folder)):
            raise UserError(f"{self.path} holds no {self.noun}.", "path")
        if self.reads_plainly:
            layout = top_level_layout([(parts, path) for parts, path in found if in_common_formats(path)])
        else:
            layout = layout_of(found, level, self.exclude)
        if layout.level:
            self.console.note(layout.level)
        if layout.unused:
            self.console.note(f"Not using {some(layout.unused)}: outside the splits.")
        rows = [Row(source_at(path), label, split) for path, split, label in layout.places]
        names, folders = getattr(self, "class_names", None), sorted(labels_of(rows))
        if names and folders and set(map(plain_name, described(names))).isdisjoint(map(plain_name, folders)):
            self.console.note(
                f"No folder is named after a class, so the {self.noun} in {some(folders, 3)} have no label."
            )
            return [replace(row, label=None) for row in rows]
        return rows


ClassLevel = Annotated[
    Level, "the classes: 1 for the outermost folders, -1 for the innermost, the whole `path`, or each file's `name`"
]


@dataclass(eq=False, kw_only=True)
class Folder(InFolders, ImageDataset):
    """Images in a folder for each class, with or without `train`, `val` and `test` folders above those.

    Images outside any class folder, or in one named `unlabelled`, have no label.
    """

    class_level: ClassLevel = None

    @classmethod
    def reading(cls, path: Path, options: Mapping[str, Any]) -> Reading:
        if not (path.is_dir() or is_archive(path)):
            return Reading(0)
        survey = Survey(unpacked(path), options)
        if not options.get("class_level") and (named := survey.classes_in_names()):
            unread = f'the classes in their names ({some(named, 3)}) unless data.class_level = "name"'
            return Reading(1, "images with no labels", [unread])
        if not survey.side_files:
            return Reading(1)
        if survey.folder_classes:
            return Reading(1, f"classes from the folders ({some(survey.folder_classes, 3)})")
        return Reading(1, "images with no labels", survey.unread())

    def rows(self) -> list[Row]:
        rows, folder = self.rows_in_folders(images_under, File, self.class_level), unpacked(self.path)
        if unused := [str(file.relative_to(folder)) for file in side_files(folder)]:
            self.console.note(f"Not using {some(unused, 5)}.")
        return rows
