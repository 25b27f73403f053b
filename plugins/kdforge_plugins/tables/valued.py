"""Data sets whose samples may have several labels, or numbers, in place of one class."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from kdforge import UserError, digest
from kdforge_plugins.tables.labelled import ClassDataset, refuse_twins
from kdforge_plugins.tables.rows import Row, some
from kdforge_plugins.tables.values import ValueOptions, ValueReader

_LABELLED = "labelled"  # the one stratum that holdouts and subsets are drawn from
_MOST_CELLS = 4_000_000_000


@dataclass(eq=False, kw_only=True)
class ValuedDataset(ValueOptions, ClassDataset):
    """Unless `labels` is "class", a row's label is what `value_reader` made of it, and `classes` name the values.

    Its facts then have the `offsets` and `scales` that a model puts on its outputs, so that it learns standard ones.
    """

    other_tasks: ClassVar[Mapping[str, str]]
    """By `labels`."""

    @classmethod
    def task_with(cls, options: Mapping[str, Any]) -> str:
        return cls.other_tasks.get(options.get("labels", ""), cls.task)

    @property
    def has_values(self) -> bool:
        return self.labels != "class"

    @cached_property
    def value_reader(self) -> ValueReader:
        return ValueReader(self)

    def listed(self) -> list[Row]:
        if self.label_columns and not self.has_values:
            raise UserError('goes with `label_columns`: set it to "several" or "numbers".', "labels")
        for_classes = {
            "balance": self.balance != "none",
            "class_names": self.class_names,
            "more_labels": self.more_labels,
        }
        for key in (key for key, is_set in for_classes.items() if is_set and self.has_values):
            raise UserError("takes one class a sample.", key)
        rows = super().listed()
        if self.has_values:
            self.facts = {**self.facts, "labels": self.labels, "label_columns": list(self.label_columns)}
            for row in (row for row in rows if row.label is not None):
                row.values, row.label = json.loads(row.label or ""), _LABELLED
        return rows

    def classes_of(self, train: list[Row], val: list[Row]) -> list[str]:
        if not self.has_values:
            return super().classes_of(train, val)
        if not (found := {name for row in train for name in row.values or ()}):
            raise UserError("no training sample has any. Name their column, or leave this out.", "labels")
        declared = list(self.class_order) or self.declared_classes() or self.value_reader.names
        if unknown := sorted(found - set(declared)) if declared else None:
            raise UserError(f"leaves out {some(unknown)}.", "class_order")
        are_numbers = all(re.fullmatch("-?[0-9]{1,18}", name) for name in found)
        classes = list(dict.fromkeys(declared)) or sorted(sorted(found), key=int if are_numbers else str)
        if not declared:
            refuse_twins(classes)
        if len(classes) * len(train) > _MOST_CELLS:
            raise UserError(f"has {len(classes):,} labels: times the samples, the limit is {_MOST_CELLS:,}.", "path")
        return classes

    def numbered(self, rows: list[Row]) -> np.ndarray:
        if not self.has_values:
            return super().numbered(rows)
        return np.array([-1 if row.values is None else 0 for row in rows], np.int64)

    def split_of(self, rows: list[Row], training: bool) -> Any:
        split = super().split_of(rows, training)
        if self.has_values:
            split.values = self._values_of(rows)
            if training and split.labelled.any():
                self.facts = {**self.facts, **self._units(split.values[split.labelled])}
            split.scales = np.array(self.facts.get("scales", [1] * len(self.classes)), np.float32)
        return split

    def _values_of(self, rows: list[Row]) -> np.ndarray:
        shape, are_numbers = (len(rows), len(self.classes)), self.labels == "numbers"
        table = np.full(shape, np.nan, np.float32) if are_numbers else np.zeros(shape, np.int8)
        places, unknown = {name: at for at, name in enumerate(self.classes)}, set()
        for number, row in enumerate(rows):
            for name, value in (row.values or {}).items():
                if name in places:
                    table[number, places[name]] = value
                else:
                    unknown.add(name)
        if unknown and are_numbers:
            raise UserError(f"has {some(sorted(unknown))}, where the run has {some(self.classes)}.", "label_columns")
        if unknown:
            self.add_finding(f"The scores leave out labels that no training sample has: {some(sorted(unknown), 5)}.")
        return table

    def _units(self, values: np.ndarray) -> dict[str, list[float]]:
        """A number's mean and deviation, or the log-odds of a label."""
        if self.labels == "several":
            counts = values.sum(0, np.int64)
            offsets, scales = np.log((counts + 0.5) / (len(values) - counts + 0.5)), np.ones(len(counts))
        else:
            numbers = np.ma.masked_invalid(values.astype(float))
            offsets, scales = numbers.mean(0).filled(0), numbers.std(0).filled(0)
            if fixed := [name for name, scale in zip(self.classes, scales, strict=True) if not scale]:
                raise UserError(f"{some(fixed)} doesn't vary among the training {self.noun}.", "label_columns")
        return {"offsets": offsets.astype(np.float32).tolist(), "scales": scales.astype(np.float32).tolist()}

    def contents(self) -> dict[str, str]:
        contents = super().contents()
        for name, split in (("training", self.train), ("validation", self.val)) if self.has_values else ():
            contents[f"the {name} labels"] = digest(split.labels.tobytes(), split.values.tobytes())
        return contents

    @property
    def classes_noun(self) -> str:
        return {"several": "labels", "numbers": "to predict"}.get(self.labels, super().classes_noun)
