"""From tables to rows: which files to read, and which column holds what."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from kdforge import UserError, suggest
from kdforge_plugins.tables.contents import (
    NO,
    YES,
    class_columns,
    misread,
    number_columns,
    others_than,
    without_one_hot,
)
from kdforge_plugins.tables.files import is_litter
from kdforge_plugins.tables.more_labels import is_suggestions
from kdforge_plugins.tables.rows import UNLABELLED, some, split_in_name
from kdforge_plugins.tables.table_file import TableFile, plain_name

Names = Mapping[str, Sequence[Sequence[str]]]
"""For each role, the usual column names. One from an earlier tuple wins; two from the same one are ambiguous."""

COMMON_NAMES: Names = {
    "label": (("label", "labels", "class", "classname", "category", "target"), ("classid", "labelid", "categoryid")),
    "split": (("split", "subset", "set", "partition"),),
    "group": (("group", "groupid"),),
}
PLAIN_ENDINGS = (".csv", ".tsv", ".jsonl", ".ndjson")
Column = Annotated[str | None, "unset: found by its usual names or its contents"]
LabelColumn = Annotated[str | None, 'unset: found by its usual names or its contents; "": there are no labels']


_FLAGS = {"isvalid": ("val", "train"), "isval": ("val", "train"), "istest": ("test", "train")}
_FLAGS |= {"isvalidation": ("val", "train"), "istrain": ("train", "test"), "istraining": ("train", "test")}


@dataclass
class Reader:
    """The first role in `names` is the sample's. `options` has a `ROLE_column` for each. `splits` are by any name.

    `found` holds, by role, the columns that were told by their contents. `plainly`: go by the usual names alone.
    """

    names: Names
    options: Any
    splits: Mapping[str, str]
    plainly: bool = False
    found: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)

    def tables(self, path: Path, tables: Sequence[Path]) -> list[tuple[Path, str]]:
        """Those to read, each with the split of its rows. Training comes first."""
        by_split = defaultdict(list)
        for table in tables:
            by_split[self.split_of(table, path)].append(table)
        if "train" not in by_split and None in by_split:
            by_split["train"] = by_split[None]
        chosen = []
        for split in filter(None, by_split):
            named = [table for table in by_split[split] if table.stem.lower() in self.splits] or by_split[split]
            named = [table for table in named if table.suffix.lower() in PLAIN_ENDINGS] or named
            if len(named) > 1 and named[0].stem.lower() not in self.splits and split == "train":
                chooses = hasattr(self.options, "tables")
                advice = "Name here those to read." if chooses else "Give the path of the one with the labels."
                raise UserError(
                    f"{path} holds several tables ({some(table.name for table in named)}) that could be its {split} "
                    f"split. {advice}",
                    "tables" if chooses else "path",
                )
            chosen += [(table, split) for table in named]
        if not chosen:
            raise UserError(f"{path} holds no table of samples.", "path")
        return sorted(chosen, key=lambda pair: (pair[1] != "train" and not self.plainly, pair))

    def split_of(self, table: Path, root: Path) -> str | None:
        """By its name, or else by its folders'."""
        names = table.stem, *(table.parent.relative_to(root).parts if root.is_dir() else ())
        return next(filter(None, (split_in_name(name, self.splits) for name in names)), None)

    def with_labels_found(self, table_file: TableFile, split: str = "train") -> TableFile:
        """If no column is named as labels are: one-hot columns, or the one column whose values repeat."""
        if self._labels_are_optional:  # other columns are then no labels
            return table_file
        if self.plainly or self.options.label_column is not None or self.column(table_file, "label", False) is not None:
            return table_file
        table_file = without_one_hot(table_file, [] if table_file.is_headerless else self.unused(table_file))
        if (
            self.column(table_file, "label", False) is None
            and len(found := class_columns(table_file, self.unused(table_file))) == 1
        ):
            self.found["label"] = table_file.header[found[0]]
        if split == "train" and self.column(table_file, "label", False) is None:
            _refuse_scores(table_file, self.unused(table_file))
        return table_file

    @property
    def _labels_are_optional(self) -> bool:
        return any(getattr(self.options, name, None) for name in ("class_names", "labels_are_optional"))

    def unused(self, table_file: TableFile) -> list[int]:
        return others_than(table_file, [self.column(table_file, role, False) for role in self.names])

    def describe(self, table_file: TableFile) -> str:
        columns = {role: self.column(table_file, role, False) for role in self.names}
        used = ", ".join(f'{role}s from "{table_file.header[at]}"' for role, at in columns.items() if at is not None)
        unused = some((f'"{table_file.header[at]}"' for at in self.unused(table_file)), 5)
        return f"Reading {table_file.path}: {used}." + f" Not using {unused}." * bool(unused)

    def rows(self, table_file: TableFile, default_split: str) -> Iterator[tuple[str, str, dict[str, str | None]]]:
        """Each row's place, its split, and its cell for each role."""
        columns = self._columns(table_file, needs_labels=default_split not in ("test", *UNLABELLED))
        flag = None if columns["split"] is None else _FLAGS.get(plain_name(table_file.header[columns["split"]]))
        for number, cells in table_file.rows:
            place = f"{table_file.path.name}, row {number}"
            cell = {role: None if column is None else cells[column] or None for role, column in columns.items()}
            written = (
                cell["split"] or (default_split if columns["split"] is None or not cell["label"] else "")
            ).lower()
            if flag and written in (*YES, *NO):
                written = flag[written in NO]
            if written in UNLABELLED or default_split in UNLABELLED:
                yield place, "train", cell | {"label": None}
            elif written in self.splits:
                yield place, self.splits[written], cell
            else:
                self.faults.append(f'{place}: the split "{written}" is none of {", ".join(self.splits)}')

    def _columns(self, table_file: TableFile, needs_labels: bool) -> dict[str, int | None]:
        columns, sample = (
            {role: self.column(table_file, role, needs_labels) for role in self.names},
            next(iter(self.names)),
        )
        unknown = others_than(table_file, columns.values())
        needs_labels = needs_labels and not self._labels_are_optional
        lacks_labels = needs_labels and columns["label"] is None and self.options.label_column is None and unknown
        if columns[sample] is None or lacks_labels:
            role = sample if columns[sample] is None else "label"
            hint = f"The header must be the first row, which has {some(map(repr, table_file.header))}."
            if table_file.is_headerless:
                first = some(map(repr, table_file.rows[0][1]))
                hint = f'Its columns are "1" to "{len(table_file.header)}", and begin with {first}.'
            cause = f"can't tell which column of {table_file.path} holds the {role}s."
            numbers = ' For numbers to predict, set data.labels = "numbers".' * (role == "label")
            raise UserError(f"{cause} Name it here. {hint}{numbers}", f"{role}_column")
        return columns

    def column(self, table_file: TableFile, role: str, needs_labels: bool) -> int | None:
        option, header = f"{role}_column", [plain_name(name) for name in table_file.header]
        given = getattr(self.options, option)
        if given is None and self.found.get(role) in table_file.header:
            return table_file.header.index(self.found[role])
        usual = [*self.names[role], *([tuple(_FLAGS)] if role == "split" and not self.plainly else [])]
        for names in usual if given is None else [(plain_name(given),)] if given else []:
            found = [number for number, name in enumerate(header) if name in names]
            if len(found) > 1:
                both = " and ".join(f'"{table_file.header[number]}"' for number in found)
                raise UserError(f"{both} in {table_file.path} could each be the {role}. Name one here.", option)
            if found:
                return found[0]
        if given and (needs_labels or role != "label"):
            raise UserError(f'{table_file.path} has no column "{given}". {suggest(given, table_file.header)}', option)
        return None

    def refuse_faults(self) -> None:
        if self.faults:
            listing = some((f"\n  {fault}" for fault in self.faults), 100).replace(", \n", "\n")
            raise UserError(f"{len(self.faults):,} of the rows can't be used.{listing}", "path")


def _refuse_scores(table_file: TableFile, columns: list[int]) -> None:
    numbers = number_columns(table_file, columns)
    if len(numbers) == 1 and any(re.search(r"[.,]0*[1-9]", cells[numbers[0]]) for _, cells in table_file.rows):
        cause = f'"{table_file.header[numbers[0]]}" in {table_file.path} holds scores, and no column holds classes.'
        raise misread(cause, "numbers", 'If there are no labels, set data.label_column = "".')


def has_column(table_file: TableFile, names: Sequence[Sequence[str]]) -> bool:
    return any(plain_name(name) in usual for name in table_file.header for usual in names)


def tables_at(path: Path, endings: Sequence[str]) -> list[Path]:
    if path.is_file():
        return [path]
    files = (file for file in sorted(path.iterdir()) if file.suffix.lower() in endings and file.is_file())
    return [file for file in files if not is_litter(file.name) and not (is_predictions(file) or is_submission(file))]


def is_submission(table: Path) -> bool:
    """A competition's sample of answers, whose labels mean nothing."""
    return "samplesubmission" in plain_name(table.stem)


def is_predictions(path: Path) -> bool:
    """What `kdforge predict` or `suggest` wrote is no table of labels, though it looks like one."""
    with path.open("rb") as file:
        header = file.readline(100).rstrip()
    return is_suggestions(path) or bool(
        re.search(rb'(path|text),(labels?,confidences?($|,top\.1\.|,"?probabilities\.)|"?values\.)', header)
    )


IMAGE_NAMES = (
    ("path", "filepath", "imagepath", "imgpath"),
    ("file", "filename", "image", "imagefile", "imagename", "img", "fname"),
    ("imageid", "imgid"),
)
