"""What the data sets for encoders share. Their labels only score, so a model has no classes."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field

from kdforge import UserError
from kdforge_plugins.evaluators.embedded import OVERLAP, RECALL, SPEARMAN
from kdforge_plugins.tables.labelled import ClassDataset
from kdforge_plugins.tables.rows import Row, labels_of
from kdforge_plugins.tables.split import ClassSplit

_LEAST_CLASSES, _LEAST_HELD_OUT = 15, 5  # with fewer, a search among them is too easy to tell models apart


def _fixed(value: Any) -> Any:
    """For an inherited option that has no meaning here."""
    return field(default=value, init=False)


@dataclass(eq=False, repr=False)
class Listing:
    """The samples' `names` in the order that the data gives them, and by content, the place of each that is used."""

    names: list[str]
    noun: str
    places: dict[bytes, int] = field(default_factory=dict)


@dataclass(frozen=True)
class PlaceSpec:
    """A model with this `input_form` is given each sample's place in the `Listing`."""


@dataclass(eq=False)
class Listed(ClassSplit):
    """A split that also serves a `PlaceSpec`."""

    listing: Listing = field(default_factory=lambda: Listing([], ""), kw_only=True)

    def inputs(self, rows: np.ndarray, view: int, specs: Sequence[Any]) -> list[Any]:
        others = [spec for spec in specs if spec != PlaceSpec()]
        return self.with_places(super().inputs(rows, view, others) if others else [], rows, specs)  # type: ignore[safe-super]

    def with_places(self, others: list[Any], rows: np.ndarray, specs: Sequence[Any]) -> list[Any]:
        if PlaceSpec() not in specs:
            return others
        keys: Any = self.keys
        places, rest = [self.listing.places.get(keys[row : row + 1].tobytes()) for row in rows], iter(others)
        if None in places:
            raise UserError("can't be searched by a file of vectors, which has none for it.", "pool")
        return [torch.tensor(places) if spec == PlaceSpec() else next(rest) for spec in specs]

    def findings(self, spec: Any) -> list[str]:
        return [] if spec == PlaceSpec() else super().findings(spec)


@dataclass(eq=False, kw_only=True)
class Embeddable(ClassDataset):
    """A subclass gives `name_of`, and a `Listed` from `new_split`."""

    labels_are_optional = needs_asking = True

    dimensions: Annotated[
        tuple[Annotated[int, Field(ge=1)], ...] | Annotated[int, Field(ge=1)] | Literal["own"],
        "a smaller space than the teacher's, several nested ones, or the student's `own`; unset: the teacher's",
    ] = ()
    balance: Any = _fixed("none")
    class_order: Any = _fixed(())
    class_names: Any = _fixed(None)
    more_labels: Any = _fixed(())
    labels: Any = _fixed("class")
    label_columns: Any = _fixed(())
    label_separator: Any = _fixed(None)
    empty_labels: Any = _fixed(None)

    def name_of(self, source: Any) -> str:
        """What a table of vectors knows a sample by."""
        raise NotImplementedError

    def __post_init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self.listing = Listing([], self.noun)
        self._order: dict[int, int] = {}
        super().__post_init__()
        given = () if self.dimensions == "own" else self.dimensions
        sizes = [given] if isinstance(given, int) else given
        train = getattr(self, "train", self.val)
        scores = [SPEARMAN if getattr(self.val, "pairs", None) is not None else _by_labels(self.val), _by_labels(train)]
        self.facts = {**self.facts, "vector_sizes": sorted(set(sizes)), "scores": scores}
        self.facts |= {"own_space": True} if self.dimensions == "own" else {}
        seen = len(np.intersect1d(self.val.labels[self.val.labelled], train.labels))
        if seen and self.context.scored_classes is None:
            self.findings += (f"Training has {self.noun} of {seen:,} of the scored classes. New ones may do worse.",)

    def listed(self) -> list[Row]:
        rows = super().listed()
        self._add_to_listing(rows)
        return rows

    def extra_rows(self, listed: list[Row]) -> list[Row]:
        rows = super().extra_rows(listed)
        self._add_to_listing(rows)
        return rows

    def _add_to_listing(self, rows: list[Row]) -> None:
        self._order |= {id(row.source): place for place, row in enumerate(rows, len(self.listing.names))}
        self.listing.names += [self.name_of(row.source) for row in rows]

    def relabelled(self, train: list[Row], listed: list[Row] | None = None) -> list[Row]:
        return train

    def classes_of(self, train: list[Row], val: list[Row]) -> list[str]:
        return []

    def numbered(self, rows: list[Row]) -> np.ndarray:
        for label in sorted(labels_of(rows)):
            self._numbers.setdefault(label, len(self._numbers))
        return np.array([-1 if row.label is None else self._numbers[row.label] for row in rows], np.int64)

    def split_of(self, rows: list[Row], training: bool) -> Any:
        if not rows and not training:
            raise UserError(f"holds no {self.noun} to score on.", "path")
        split = super().split_of(rows, training)
        self.listing.places |= {row.content: self._order[id(row.source)] for row in rows}
        split.listing = self.listing
        return split

    def _hold_out(self, train: list[Row], listed: list[Row]) -> tuple[list[Row], list[Row]]:
        """Whole classes, where there are enough: an encoder is for things that it has not seen."""
        counts = Counter(row.label for row in train if row.label is not None)
        classes = sorted(label for label, count in counts.items() if count > 1)
        if len(classes) < _LEAST_CLASSES or any(row.group is not None for row in train):
            return super()._hold_out(train, listed)
        count = min(max(_LEAST_HELD_OUT, round(self.holdout * len(classes))), len(classes) - 2)
        held = set(sorted(classes, key=lambda label: random.Random(f"{self.seed}/{label}").random())[:count])
        self.console.note(f"Holding out {count:,} whole classes for validation, by data.seed = {self.seed}.")
        val = [replace(row, split="val") for row in train if row.label in held]
        return self._given_splits([row for row in train if row.label not in held], val)

    def summary(self) -> str:
        labelled = f" ({self.train.labelled.sum():,} labelled)" * bool(self.train.labelled.any())
        return f"{len(self.train):,} training {self.noun}{labelled}, {len(self.val):,} for validation"


def _by_labels(split: ClassSplit) -> str:
    return RECALL if np.bincount(split.labels[split.labelled], minlength=1).max() > 1 else OVERLAP
