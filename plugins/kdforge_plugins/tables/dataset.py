"""What the built-in data sets share: from a list of rows to checked and ordered splits."""

import copy
import math
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from kdforge import DataContext, Dataset, SampleHashes, UserError
from kdforge_plugins.tables.rows import Row, labels_of, some
from kdforge_plugins.tables.splitting import clusters_of, held_out, held_out_in_format_1, limited

_MOST_NAMED = 1000


@dataclass(eq=False)
class RowDataset(Dataset):
    """A subclass gives `rows` and `split_of`. Samples are ordered by their contents, so the same ones in any layout
    make the same batches."""

    noun: ClassVar[str]
    """What the samples are called, in the plural."""

    labels_are_optional: ClassVar[bool] = False
    located_by: ClassVar[tuple[str, ...]] = ("path", "val_path")

    context: DataContext
    _: KW_ONLY
    val_path: Annotated[Path | None, "validation samples that lie apart from `path`, in the same layout"] = None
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

    def listed(self) -> list[Row]:
        """The `rows`, and for validation those at `val_path`."""
        rows = self.rows()
        if not self.val_path:
            return rows
        if not getattr(self, "path", None) or any(row.split == "val" for row in rows):
            raise UserError("goes with a `path` that has no validation split of its own.", "val_path")
        apart: Any = copy.copy(self)
        apart.path, apart.facts = self.val_path, {}
        if not (others := apart.rows()):
            raise UserError(f"holds no {self.noun}.", "val_path")
        others = [row for row in others if row.split == "val"] or others
        return rows + [replace(row, split="val") for row in others]

    def split_of(self, rows: list[Row], training: bool) -> Any:
        raise NotImplementedError

    @property
    def reads_plainly(self) -> bool:
        """Whether this is for a run from before format 3, which took only the usual names and no nested folders."""
        return self.context.format < 3

    def summary(self) -> str:
        """Of both splits, for the line that a run starts with."""
        raise NotImplementedError

    def classes_of(self, train: list[Row], val: list[Row]) -> list[str]:
        return []

    def extra_rows(self, listed: list[Row]) -> list[Row]:
        """More to train on, without labels."""
        return []

    def relabelled(self, train: list[Row], listed: list[Row] | None = None) -> list[Row]:
        """With labels that were given apart. Each of those must be for one of these rows or the `listed` ones."""
        return train

    def scanned(self, sources: list[Any]) -> list[bytes | str]:
        """For each source, 16 bytes of `content` and then its `likeness`, or else what is wrong with it."""
        raise NotImplementedError

    def hashes_of(self, rows: list[Row]) -> SampleHashes:
        return SampleHashes.of([row.likeness for row in rows])

    def prepare(self, rows: list[Row]) -> None:
        """Given all the rows that will be used, once they are checked."""

    def __post_init__(self) -> None:
        context, self.console = self.context, self.context.console
        rows, is_scoring = self.listed(), context.scored_classes is not None
        if context.scoring_everything or context.scored_split in ("test", "all"):
            self._score_one_split(rows)
            return
        train, val = self._choose(rows)
        train += self.extra_rows(rows)
        self.classes = context.scored_classes or self.classes_of(self.relabelled(train, rows), val)
        if val:
            self.val_name, is_needed = val[0].split, not is_scoring or context.scored_split == "train"
            train, val = self._given_splits(train if is_needed else [], val)
        else:
            self.val_name = "holdout"
            train, val = self._hold_out(train, rows)
        train = self.relabelled(train)  # only now, so that new labels don't move the holdout
        if context.scored_split == "train":
            self.val_name, train, val = "train", [], train
        self.prepare(train + val)
        self.train, self.val = self._split(train, True), self._split(val, False)
        if not is_scoring:
            self.console.note(f"Data: {self.summary()}")

    def contents(self) -> dict[str, str]:
        return {f"the training {self.noun}": self.train.contents, f"the validation {self.noun}": self.val.contents}

    def _split(self, rows: list[Row], training: bool) -> Any:
        split = self.split_of(rows, training)
        split.hashes = self.hashes_of(rows)
        if training and rows:
            clusters = clusters_of(rows, split.hashes.exact.tolist())
            number_of = {row: number for number, cluster in enumerate(clusters) for row in cluster}
            split.groups = np.resize([number_of[row] for row in rows], len(split))  # samples come from rows in turn
        return split

    def _score_one_split(self, rows: list[Row]) -> None:
        """For a finished run: the split that is asked for, or else validation, or test, or all there is."""
        names = {row.split for row in rows}
        self.val_name = self.context.scored_split or next((name for name in ("val", "test") if name in names), "all")
        if self.val_name not in (*names, "all"):
            raise UserError(f"has no {self.val_name} split.", "path")
        rows = self._checked([row for row in rows if self.val_name in (row.split, "all")])
        self.prepare(rows)
        self.classes = self.context.scored_classes or []
        self.val = self._split(rows, False)

    def add_finding(self, sentence: str) -> None:
        self.findings += (sentence,)
        self.console.warn(sentence)

    def _choose(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        by_split = defaultdict(list)
        for row in rows:
            by_split[row.split].append(row)
        train = by_split["train"]
        val = [] if self.validation == "holdout" else by_split["test" if self.validation == "test" else "val"]
        if not train and (self.context.scored_classes is None or self.context.scored_split == "train" or not val):
            hint = " What is named for validation or test is never trained on." * bool(rows)
            raise UserError(f"holds no training {self.noun}.{hint}", "path")
        if self.validation == "test" and not val:
            raise UserError('is "test", but the data has no test split.', "validation")
        if val and labels_of(train) and not (labels_of(val) or self.labels_are_optional):
            raise UserError(
                f'the validation {self.noun} have no labels. Label them, or set this to "holdout".', "validation"
            )
        groups = {row.group for row in train} & {row.group for row in val + by_split["test"]}
        if straddling := sorted(group for group in groups if group is not None):
            raise UserError(
                f"these groups are in training and in another split: {some(straddling)}. Keep each in one.", "path"
            )
        return train, val

    def _given_splits(self, train: list[Row], val: list[Row]) -> tuple[list[Row], list[Row]]:
        readable = self._checked(limited(train, self.limit, self.seed) + limited(val, self.limit, self.seed))
        train, val = ([row for row in readable if (row.split == "train") == side] for side in (True, False))
        if not val:
            raise UserError(f"none of the validation {self.noun} can be read.", "path")
        if self.context.format == 1:
            validated = {row.content for row in val}
            return [row for row in train if row.content not in validated or row.label is not None] or train, val
        return self._without_copies_of(val, train), val

    def _hold_out(self, train: list[Row], listed: list[Row]) -> tuple[list[Row], list[Row]]:
        pool = self._checked(limited(train, self.limit and math.ceil(self.limit / (1 - self.holdout)), self.seed))
        hashes, trained = self.hashes_of(pool), self.context.trained
        barred = set(compress(pool, hashes.among(trained))) if trained else set()
        if self.context.format == 1:
            chosen = held_out_in_format_1(pool, self.holdout, self.seed)
        else:
            chosen = held_out(clusters_of(pool, hashes.clusters().tolist()), self.holdout, self.seed, barred)
        if not chosen:
            cause = f"different {self.noun}, or too few groups," + " that were not trained on" * bool(barred)
            raise UserError(f"too few {cause} to hold any out for validation. Add more.", "path")
        if unscored := sorted(labels_of(pool) - labels_of(chosen)):
            self.add_finding(
                f"The scores cover {len(labels_of(chosen)):,} of {len(labels_of(pool)):,} classes. These have too few "
                f"groups or different {self.noun} to hold any out: {some(unscored)}."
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
        results = self.scanned([row.source for row in rows])
        faults = []
        for row, result in zip(rows, results, strict=True):
            if isinstance(result, str):
                faults.append(f"\n  {row.source.name}: {result}")
            else:
                row.content, row.likeness = result[:16], result[16:]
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
        is_copy = self.hashes_of(train).among(self.hashes_of(val))
        copies, kept = list(compress(train, is_copy)), list(compress(train, ~is_copy))
        if not copies:
            return train
        examples = some((row.source.name for row in copies), 3)
        if not kept or labels_of(train) != labels_of(kept):
            whose = f" of {some(sorted(labels_of(train) - labels_of(kept)))}" if kept else ""
            raise UserError(
                f"all the training {self.noun}{whose} have copies in validation, such as {examples}. "
                'Give splits that differ, or set this to "holdout".',
                "validation",
            )
        self.left_out = {"copies": len(copies)}
        self.add_finding(
            f"Training leaves out {len(copies):,} {self.noun} that have copies or near copies in validation."
        )
        self.console.note(f"They are {examples}.")
        return kept
