"""From tables to rows: which files to read, and which column holds what."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from kdforge import UserError, suggest
from kdforge_plugins.datasets.files import is_litter
from kdforge_plugins.datasets.rows import UNLABELLED, some, split_in_name
from kdforge_plugins.datasets.sheet import Sheet, plain_name

Names = Mapping[str, Sequence[Sequence[str]]]
"""For each role, the usual column names. One from an earlier tuple wins; two from the same one are ambiguous."""

COMMON_NAMES: Names = {
    "label": (("label", "labels", "class", "classname", "category", "target"),),
    "split": (("split", "subset", "set", "partition"),),
    "group": (("group", "groupid"),),
}
Column = Annotated[str | None, "unset: found by its usual names"]
LabelColumn = Annotated[str | None, 'unset: found by its usual names; "": there are no labels']


@dataclass
class Reader:
    """The first role in `names` is the sample's. `options` has a `ROLE_column` for each. `splits` are by any name."""

    names: Names
    options: Any
    splits: Mapping[str, str]
    faults: list[str] = field(default_factory=list)

    def tables(self, path: Path, endings: Sequence[str]) -> list[tuple[Path, str]]:
        """The tables to read, each with the split of its rows."""
        tables, by_split = tables_at(path, endings), defaultdict(list)
        for table in tables:
            by_split[split_in_name(table.stem, self.splits)].append(table)
        if "train" not in by_split and None in by_split:
            by_split["train"] = by_split[None]
        chosen = []
        for split in filter(None, by_split):
            named = [table for table in by_split[split] if table.stem.lower() in self.splits] or by_split[split]
            if len(named) > 1 and named[0].stem.lower() not in self.splits:
                raise UserError(
                    f"{path} holds several tables ({some(table.name for table in named)}) that could be its {split} "
                    "split. Give the path of the one with the labels, or move the others away.",
                    "path",
                )
            chosen += [(table, split) for table in named]
        if not chosen:
            raise UserError(f"{path} holds no {' or '.join(endings)} table.", "path")
        if unused := sorted(table.name for table in set(tables) - {table for table, _ in chosen}):
            self.options.console.note(f"Not using {some(unused)}.")
        return sorted(chosen)

    def rows(self, sheet: Sheet, default_split: str) -> Iterator[tuple[str, str, dict[str, str | None]]]:
        """Each row's place, its split, and its cell for each role."""
        columns = self._columns(sheet, needs_labels=default_split not in ("test", *UNLABELLED))
        for number, cells in sheet.rows:
            place = f"{sheet.path.name}, row {number}"
            cell = {role: None if column is None else cells[column] or None for role, column in columns.items()}
            written = (
                cell["split"] or (default_split if columns["split"] is None or not cell["label"] else "")
            ).lower()
            if written in UNLABELLED or default_split in UNLABELLED:
                yield place, "train", cell | {"label": None}
            elif written in self.splits:
                yield place, self.splits[written], cell
            else:
                self.faults.append(f'{place}: the split "{written}" is none of {", ".join(self.splits)}')

    def _columns(self, sheet: Sheet, needs_labels: bool) -> dict[str, int | None]:
        columns, sample = {role: self.column(sheet, role, needs_labels) for role in self.names}, next(iter(self.names))
        unknown = [name for number, name in enumerate(sheet.header) if name and number not in columns.values()]
        lacks_labels = needs_labels and columns["label"] is None and self.options.label_column is None and unknown
        if columns[sample] is None or lacks_labels:
            role = sample if columns[sample] is None else "label"
            raise UserError(
                f"can't tell which column of {sheet.path} holds the {role}s. Name it here. The header must be "
                f"the first row, which has {some(map(repr, sheet.header))}.",
                f"{role}_column",
            )
        return columns

    def column(self, sheet: Sheet, role: str, needs_labels: bool) -> int | None:
        option, header = f"{role}_column", [plain_name(name) for name in sheet.header]
        given = getattr(self.options, option)
        for names in self.names[role] if given is None else [(plain_name(given),)] if given else []:
            found = [number for number, name in enumerate(header) if name in names]
            if len(found) > 1:
                both = " and ".join(f'"{sheet.header[number]}"' for number in found)
                raise UserError(f"{both} in {sheet.path} could each be the {role}. Name one here.", option)
            if found:
                return found[0]
        if given and (needs_labels or role != "label"):
            raise UserError(f'{sheet.path} has no column "{given}". {suggest(given, sheet.header)}', option)
        return None

    def refuse_faults(self) -> None:
        if self.faults:
            listing = some((f"\n  {fault}" for fault in self.faults), 100).replace(", \n", "\n")
            raise UserError(f"{len(self.faults):,} of the rows can't be used.{listing}", "path")


def has_column(sheet: Sheet, names: Sequence[Sequence[str]]) -> bool:
    return any(plain_name(name) in usual for name in sheet.header for usual in names)


def tables_at(path: Path, endings: Sequence[str]) -> list[Path]:
    """What `kdforge predict` wrote is no table of labels, though it looks like one."""
    if path.is_file():
        return [path]
    files = (file for file in sorted(path.iterdir()) if file.suffix.lower() in endings and file.is_file())
    return [file for file in files if not is_litter(file.name) and not _is_predictions(file)]


def _is_predictions(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).rstrip().endswith((b"path,label,confidence", b"text,label,confidence"))
