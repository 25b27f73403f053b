"""Data sets whose samples have classes: one class list for every split, and evening out skewed ones."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from kdforge import UserError, digest, suggest
from kdforge_plugins.tables.archives import unpacked
from kdforge_plugins.tables.class_names import ClassNames, described
from kdforge_plugins.tables.contents import joined_by, misread
from kdforge_plugins.tables.dataset import RowDataset
from kdforge_plugins.tables.more_labels import labels_by_id, suggestions_in
from kdforge_plugins.tables.rows import Row, labels_of, some
from kdforge_plugins.tables.split import ClassSplit
from kdforge_plugins.tables.table_file import plain_name

_MARK = r"\W+|[#<]?n/?a>?|nan|null|none|missing|unknown|total"


@dataclass(eq=False, kw_only=True)
class ClassDataset(RowDataset):
    """A subclass gives `rows` and `new_split`."""

    balance: Annotated[Literal["none", "sampling", "weights"], "how to even out skewed classes"] = "none"
    class_order: Annotated[tuple[str, ...], "every class, in the order to number them; unset: by name"] = ()
    class_names: Annotated[
        ClassNames | None, "the classes, for samples with no labels: a list, a table of descriptions, or a file"
    ] = None
    more_labels: Annotated[tuple[Path, ...] | Path, "tables from `kdforge suggest`, with labels filled in"] = ()

    def new_split(self, sources: list[Any], labels: np.ndarray, contents: str, training: bool) -> ClassSplit:
        raise NotImplementedError

    def declared_classes(self) -> list[str]:
        """The order that the source itself gives its classes, if any. Called after `rows`."""
        return []

    @cached_property
    def _described(self) -> dict[str, list[str]]:
        return described(self.class_names) if self.class_names else {}

    def listed(self) -> list[Row]:
        """A label takes the spelling of the class name that differs from it only in case, spaces and hyphens."""
        rows, names = super().listed(), {plain_name(name): name for name in self._described}
        for row in rows if names else ():
            row.label = row.label and names.get(plain_name(row.label), row.label)
        if any(self._described.values()):
            self.facts = {**self.facts, "descriptions": self._described}
        return rows

    def id_of(self, source: Any) -> str:
        """What `suggest` knows a sample by, wherever the data lies. It looks like no number to a spreadsheet."""
        return f"id-{digest(source.name.removeprefix(self._root))[:16]}"

    @cached_property
    def _root(self) -> str:
        path = getattr(self, "path", None) and unpacked(self.path)  # type: ignore[attr-defined]
        return str(path if path.is_dir() else path.parent) if path else ""

    @cached_property
    def _more_labels(self) -> dict[str, tuple[str, str]]:
        if self.context.scored_classes is not None:
            return {}
        named = [self.more_labels] if isinstance(self.more_labels, Path) else self.more_labels
        tables = list(dict.fromkeys([*suggestions_in(getattr(self, "path", None)), *named]))
        labels = labels_by_id(tables)
        if tables:
            self.console.note(f"Taking {len(labels):,} labels from {some(table.name for table in tables)}.")
        return labels

    def relabelled(self, train: list[Row], listed: list[Row] | None = None) -> list[Row]:
        if not (labels := self._more_labels):
            return train
        if listed is not None:
            known = {self.id_of(row.source) for row in (*train, *listed)}
            if lost := [place for key, (_, place) in labels.items() if key not in known]:
                raise UserError(f"the data has no sample for {some(lost, 5)}. Was it renamed?", "more_labels")
        spelled = {plain_name(name): name for name in (*labels_of(train), *self._described)}
        given = {key: spelled.get(plain_name(label), label) for key, (label, _) in labels.items()}
        return [replace(row, label=given.get(self.id_of(row.source), row.label)) for row in train]

    @property
    def classes_noun(self) -> str:
        return "classes"

    def summary(self) -> str:
        return (
            f"{len(self.train):,} training {self.noun} ({self.train.labelled.sum():,} labelled), "
            f"{len(self.val):,} for validation, {len(self.classes):,} {self.classes_noun}"
        ) + f" ({some(self.classes, 4)})" * bool(self.classes)

    def contents(self) -> dict[str, str]:
        splits = {"training": self.train, "validation": self.val}
        return super().contents() | {f"the {name} labels": digest(s.labels.tobytes()) for name, s in splits.items()}

    def classes_of(self, train: list[Row], val: list[Row]) -> list[str]:
        trained = labels_of(train) or labels_of(val)
        declared = list(self.class_order or self._described) or self.declared_classes()
        if len(set(declared)) < len(declared):
            raise UserError(f'names "{Counter(declared).most_common(1)[0][0]}" twice.', "class_order")
        are_numbers = not self.reads_plainly and all(re.fullmatch("-?[0-9]{1,18}", name) for name in trained)
        classes = declared or sorted(sorted(trained), key=int if are_numbers else str)
        if unknown := sorted((trained | labels_of(val)) - set(classes)):
            if declared:
                key = "class_names" if self.class_names and not self.class_order else "class_order"
                raise UserError(f"leaves out {some(unknown)}. {suggest(unknown[0], classes)}".strip(), key)
            hint = suggest(unknown[0], classes)
            raise UserError(f"validation has classes that training lacks: {some(unknown)}. {hint}".strip(), "path")
        if len(classes) == 1:
            hint = f"If a folder holds the classes, point at it; if the {self.noun} have no labels, leave them out."
            raise UserError(f'has only one class, "{classes[0]}". {hint}', "path")
        if not declared:
            refuse_twins(classes)
        return classes

    def numbered(self, rows: list[Row]) -> np.ndarray:
        """Each row's class, or -1."""
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(self.classes)}
        if self.classes and (unknown := sorted(labels_of(rows) - set(self.classes))):
            raise UserError(
                f"has classes that the run lacks: {some(unknown)}. {suggest(unknown[0], self.classes)}", "path"
            )
        return np.array([numbers.get(row.label, -1) for row in rows], np.int64)

    def split_of(self, rows: list[Row], training: bool) -> Any:
        labels = self.numbered(rows)
        keys = b"".join(row.content for row in rows)
        split = self.new_split([row.source for row in rows], labels, digest(keys), training)
        split.keys = np.frombuffer(keys, "S16") if self.context.format >= 4 else None
        if training:
            self._balance(split)
        return split

    def _balance(self, split: ClassSplit) -> None:
        """Every class gets the same total weight, and the labelled rows together keep theirs."""
        counts = np.bincount(split.labels[split.labelled])
        if self.balance == "none" or not counts.any():
            return
        weights = (counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)).astype(np.float32)
        if self.balance == "weights":
            split.class_weights = weights
        else:
            split.sampling_weights = np.where(split.labelled, weights[split.labels], 1.0).astype(np.float64)


def refuse_marks(rows: list[Row], any_word: bool = False) -> None:
    """Beside numbers, a mark for a missing value must not pass for a class; with `any_word`, nor may a rare word."""
    counts = Counter(row.label for row in rows if row.label is not None)
    number = r"-?[0-9]+(\.[0-9]*)?" if any_word else r"-?(0|[1-9][0-9]*)(\.[0-9]*)?"  # a table's 007 is a name
    words = sorted(name for name in counts if not re.fullmatch(number, name))
    are_marks = all(re.fullmatch(_MARK, name.casefold()) for name in words)
    are_rare = len(words) < len(counts) / 2 or sum(counts[name] for name in words) < counts.total() / 10
    if words and len(counts) - len(words) > 1 and (are_marks or (any_word and are_rare)):
        fix = "Leave a missing label empty or, if these are classes, list every class in data.class_order."
        raise UserError(f"the labels are numbers, except {some(map(repr, words))}. {fix}", "path")


def refuse_scores_and_lists(rows: list[Row]) -> None:
    """Each score, and each mixture of labels, would become a class of its own."""
    labels, fix = sorted(labels_of(rows)), "If they are classes, list them all in data.class_order."
    are_numbers = all(re.fullmatch(r"-?[0-9]*\.?[0-9]+(e[+-]?[0-9]+)?", label) for label in labels)
    if are_numbers and (scores := [label for label in labels if not float(label).is_integer()]):
        raise misread(f"the labels are scores, such as {some(scores, 3)}, and not classes.", "numbers", fix)
    lists = [label for label in labels if re.fullmatch(r"""[\[({](["'].*["'],?|[-\d., ]*)[\])}]""", label)]
    lists = lists or [label for label in labels if "," in label] * all(label[0] + label[-1] == "[]" for label in labels)
    if not (lists := lists or next(filter(None, (joined_by(mark, labels) for mark in "|;, ")), [])):
        return
    if all(re.fullmatch("-?[0-9]+(,[0-9]+)?", label) for label in labels):
        cause = f"the labels, such as {lists[-1]!r}, are lists or have a decimal comma."
        raise UserError(f'{cause} Set this to "several" or "numbers".', "labels")
    are_vectors = any(re.fullmatch(r"[\[(][-\d., ]*\.0*[1-9][-\d., ]*[\])]", label) for label in lists)
    raise misread(f"the labels are lists, such as {lists[-1]!r}.", "numbers" if are_vectors else "several", fix)


def refuse_twins(classes: list[str]) -> None:
    """ "Cat" and "cat", or "1" and "1.0", are more often one class typed two ways than two classes."""
    spellings = defaultdict(list)
    for name in classes:
        plain = " ".join(name.casefold().split())
        spellings[plain.removesuffix(".0")].append(f'"{name}"')
    if twins := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        fix = "Spell each class one way or, if they really differ, list every class in data.class_order."
        raise UserError(f"these classes differ only in spelling: {some(twins)}. {fix}", "path")
