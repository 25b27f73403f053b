"""What the built-in data sets share: from a list of rows to checked and ordered splits."""

import math
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from kdforge import DataContext, Dataset, UserError
from kdforge_plugins.datasets.rows import Row, labels_of, some
from kdforge_plugins.datasets.scan import scan
from kdforge_plugins.datasets.splitting import held_out, limited

_MOST_NAMED = 1000


@dataclass(eq=False)
class RowDataset(Dataset):
    """A subclass gives `rows` and `split_of`. Samples are ordered by their contents, so the same ones in any layout,
    under any labels, have the same views and share the teacher's store."""

    noun: ClassVar[str]
    """What the samples are called, in the plural."""

    context: DataContext
    _: KW_ONLY
    seed: Annotated[NonNegativeInt, "of splits, subsets and views"] = 0
    validation: Annotated[
        Literal["auto", "holdout", "test"],
        "`auto`: the data's validation split, or else a `holdout` of the training samples",
    ] = "auto"
    holdout: Annotated[float, Field(gt=0, lt=1), "the share of each class that a holdout takes"] = 0.1
    limit: Annotated[int | None, Field(ge=2), "most samples in each split, for a quick trial"] = None
    skip_damaged: Annotated[bool, "leave out samples that can't be read, instead of stopping"] = False
    train: Any = field(init=False)
    val: Any = field(init=False)

    def rows(self) -> list[Row]:
        raise NotImplementedError

    def split_of(self, rows: list[Row], training: bool) -> Any:
        raise NotImplementedError

    def summary(self) -> str:
        """Of both splits, for the line that a run starts with."""
        raise NotImplementedError

    def classes_of(self, train: list[Row], val: list[Row]) -> list[str]:
        return []

    def extra_rows(self, listed: list[Row]) -> list[Row]:
        """More to train on, without labels."""
        return []

    def hashes(self, sources: list[Any]) -> list[bytes | str]:
        """For each source, the hash of its contents, or else what is wrong with it."""
        return scan(sources, getattr(self, "path", None), self.noun, self.console)

    def __post_init__(self) -> None:
        self.console, scored_classes = self.context.console, self.context.scored_classes
        rows = self.rows()
        if self.context.scoring_everything:
            self._score_all(rows)
            return
        train, val = self._choose(rows)
        self.classes = self.classes_of(train, val)
        train += self.extra_rows(rows)
        if val:
            train = train if scored_classes is None else []
            readable = self._checked(limited(train, self.limit, self.seed) + limited(val, self.limit, self.seed))
            train, val = (
                [row for row in readable if row.split == "train"],
                [row for row in readable if row.split != "train"],
            )
            if not val:
                raise UserError(f"none of the validation {self.noun} can be read.", "path")
        else:
            train, val = self._hold_out(train, rows)
        self.classes = scored_classes or self.classes
        self.train, self.val = self.split_of(self._without_copies_of(val, train), True), self.split_of(val, False)
        if scored_classes is None:
            self.console.note(f"Data: {self.summary()}")

    def contents(self) -> dict[str, str]:
        return {f"the training {self.noun}": self.train.contents, f"the validation {self.noun}": self.val.contents}

    def _score_all(self, rows: list[Row]) -> None:
        """Other data for a finished run: its validation or test split if it has one, or else all of it."""
        names = {row.split for row in rows}
        name = next((name for name in ("val", "test") if name in names), "train")
        if len(names) > 1:
            self.console.note(f"Scoring the {name} split.")
        self.classes = self.context.scored_classes or []
        self.val = self.split_of(self._checked([row for row in rows if row.split == name]), False)

    def _choose(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        by_split = defaultdict(list)
        for row in rows:
            by_split[row.split].append(row)
        train = by_split["train"]
        val = [] if self.validation == "holdout" else by_split["test" if self.validation == "test" else "val"]
        if not train:
            raise UserError(f"holds no training {self.noun}.", "path")
        if self.validation == "test" and not val:
            raise UserError('is "test", but the data has no test split.', "validation")
        if val and labels_of(train) and not labels_of(val):
            raise UserError(
                f'the validation {self.noun} have no labels. Label them, or set this to "holdout".', "validation"
            )
        groups = {row.group for row in train} & {row.group for row in val + by_split["test"]}
        if straddling := sorted(group for group in groups if group is not None):
            raise UserError(
                f"these groups are in training and in another split: {some(straddling)}. Keep each in one.", "path"
            )
        return train, val

    def _hold_out(self, train: list[Row], listed: list[Row]) -> tuple[list[Row], list[Row]]:
        pool = self._checked(limited(train, self.limit and math.ceil(self.limit / (1 - self.holdout)), self.seed))
        chosen = held_out(pool, self.holdout, self.seed)
        if not chosen:
            raise UserError(
                f"too few different {self.noun}, or too few groups, to hold any out for validation. Add more.", "path"
            )
        untouched = (
            ' The test split is not used; data.validation = "test" would.'
            if any(r.split == "test" for r in listed)
            else ""
        )
        self.console.note(
            f"Holding out {len(chosen):,} training {self.noun} for validation, by data.seed = {self.seed}.{untouched}"
        )
        kept = set(limited([row for row in pool if row not in chosen], self.limit, self.seed))
        return [row for row in pool if row in kept], [row for row in pool if row in chosen]

    def _checked(self, rows: list[Row]) -> list[Row]:
        """The rows that can be read, in the order of their contents."""
        results = self.hashes([row.source for row in rows])
        faults = []
        for row, result in zip(rows, results, strict=True):
            if isinstance(result, str):
                faults.append(f"\n  {row.source.name}: {result}")
            else:
                row.content = result
        listing = "".join(faults[:_MOST_NAMED]) + (
            f"\n  and {len(faults) - _MOST_NAMED:,} more" if faults[_MOST_NAMED:] else ""
        )
        if faults and (not self.skip_damaged or len(faults) == len(rows)):
            raise UserError(
                f"{len(faults):,} of the {self.noun} can't be used. Fix them, or set data.skip_damaged = true.{listing}"
            )
        if faults:
            self.console.warn(f"leaving out {len(faults):,} of the {self.noun}:{listing}")
        return sorted((row for row in rows if row.content), key=lambda row: (row.content, row.label or ""))

    def _without_copies_of(self, val: list[Row], train: list[Row]) -> list[Row]:
        """Unlabelled pools often take in the validation images. Labelled copies are the given split's, and stay."""
        validated = {row.content for row in val}
        kept = [row for row in train if row.content not in validated or row.label is not None] or train
        if len(kept) < len(train):
            self.console.note(
                f"Leaving out the unlabelled copies of validation {self.noun}: {len(train) - len(kept):,}."
            )
        if copies := [row.source.name for row in kept if row.content in validated]:
            self.console.warn(
                f"validation has copies of these training {self.noun}, which flatters it: {some(copies, 3)}."
            )
        return kept
