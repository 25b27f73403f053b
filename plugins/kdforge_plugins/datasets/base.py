"""What every image data set shares: from a list of rows to checked, ordered splits with one class list."""

import math
import unicodedata
from collections import Counter, defaultdict
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeInt

from kdforge import DataContext, Dataset, UserError, digest, suggest
from kdforge_plugins.datasets.files import images_under
from kdforge_plugins.datasets.rows import Row, some
from kdforge_plugins.datasets.scan import scan
from kdforge_plugins.datasets.splitting import held_out, limited
from kdforge_plugins.images.augment import Augment
from kdforge_plugins.images.sources import File
from kdforge_plugins.images.split import ImageSplit

_MOST_NAMED = 1000


@dataclass(eq=False)
class ImageDataset(Dataset):
    """A subclass gives `rows`. Samples are ordered by their contents, so the same images in any layout, under any
    labels, have the same views and share the teacher's store."""

    task = "classification"

    context: DataContext
    _: KW_ONLY
    seed: Annotated[NonNegativeInt, "of splits, subsets and views"] = 0
    validation: Annotated[
        Literal["auto", "holdout", "test"],
        "`auto`: the data's validation split, or else a `holdout` of the training images",
    ] = "auto"
    holdout: Annotated[float, Field(gt=0, lt=1), "the share of each class that a holdout takes"] = 0.1
    unlabelled: Annotated[Path | None, "a folder of more training images, without labels"] = None
    limit: Annotated[int | None, Field(ge=2), "most samples in each split, for a quick trial"] = None
    balance: Annotated[Literal["none", "sampling", "weights"], "how to even out skewed classes"] = "none"
    skip_damaged: Annotated[bool, "leave out images that can't be read, instead of stopping"] = False
    class_order: Annotated[tuple[str, ...], "every class, in the order to number them; unset: by name"] = ()
    augment: Augment = Augment()
    train: ImageSplit = field(init=False)
    val: ImageSplit = field(init=False)

    def rows(self) -> list[Row]:
        raise NotImplementedError

    def declared_classes(self) -> list[str]:
        """The order that the source itself gives its classes, if any. Called after `rows`."""
        return []

    def __post_init__(self) -> None:
        self.console = self.context.console
        rows = self.rows()
        for row in rows:
            row.label = row.label and unicodedata.normalize("NFC", row.label)  # macOS spells accents apart
        if self.context.scoring_everything:
            self._score_all(rows)
            return
        train, val = self._choose(rows)
        self.classes = self._classes(train, val)
        if self.unlabelled:
            train += self._extra_rows(self.unlabelled, rows)
        if val:
            train = train if self.context.scored_classes is None else []
            readable = self._checked(limited(train, self.limit, self.seed) + limited(val, self.limit, self.seed))
            train, val = (
                [row for row in readable if row.split == "train"],
                [row for row in readable if row.split != "train"],
            )
            if not val:
                raise UserError("none of the validation images can be read.", "path")
        else:
            train, val = self._hold_out(train, rows)
        self.classes = self.context.scored_classes or self.classes
        self.train, self.val = self._split(self._without_copies_of(val, train), self.augment), self._split(val, None)
        if self.context.scored_classes is None:
            self._balance(self.train)
            labelled = int(self.train.labelled.sum())
            self.console.note(
                f"Data: {len(self.train):,} training images ({labelled:,} labelled), {len(self.val):,} for validation, "
                f"{len(self.classes):,} classes"
            )

    def contents(self) -> dict[str, str]:
        splits = {"training": self.train, "validation": self.val}
        images = {f"the {name} images": split.contents for name, split in splits.items()}
        return images | {f"the {name} labels": digest(split.labels.tobytes()) for name, split in splits.items()}

    def _score_all(self, rows: list[Row]) -> None:
        """Other data for a finished run: its validation or test split if it has one, or else all of it."""
        names = {row.split for row in rows}
        name = next((name for name in ("val", "test") if name in names), "train")
        if len(names) > 1:
            self.console.note(f"Scoring the {name} split.")
        self.classes = self.context.scored_classes or []
        self.val = self._split(self._checked([row for row in rows if row.split == name]), None)

    def _choose(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        by_split = defaultdict(list)
        for row in rows:
            by_split[row.split].append(row)
        train = by_split["train"]
        val = [] if self.validation == "holdout" else by_split["test" if self.validation == "test" else "val"]
        if not train:
            raise UserError("holds no training images.", "path")
        if self.validation == "test" and not val:
            raise UserError('is "test", but the data has no test split.', "validation")
        if val and _labels(train) and not _labels(val):
            raise UserError('the validation images have no labels. Label them, or set this to "holdout".', "validation")
        groups = {row.group for row in train} & {row.group for row in val + by_split["test"]}
        if straddling := sorted(group for group in groups if group is not None):
            raise UserError(
                f"these groups are in training and in another split: {some(straddling)}. Keep each in one.", "path"
            )
        return train, val

    def _classes(self, train: list[Row], val: list[Row]) -> list[str]:
        trained = _labels(train) or _labels(val)
        declared = list(self.class_order) or self.declared_classes()
        if len(set(declared)) < len(declared):
            raise UserError(f'names "{Counter(declared).most_common(1)[0][0]}" twice.', "class_order")
        classes = declared or sorted(trained)
        if unknown := sorted((trained | _labels(val)) - set(classes)):
            if declared:
                raise UserError(f"leaves out {some(unknown)}.", "class_order")
            hint = suggest(unknown[0], classes)
            raise UserError(f"validation has classes that training lacks: {some(unknown)}. {hint}".strip(), "path")
        if len(classes) == 1:
            hint = "If that folder holds the classes, point at it; if the images have no labels, leave the label out."
            raise UserError(f'has only one class, "{classes[0]}". {hint}', "path")
        if not declared:
            _refuse_twins(classes)
        return classes

    def _extra_rows(self, folder: Path, listed: list[Row]) -> list[Row]:
        paths = [path for _, path in images_under(folder)]
        if not paths:
            raise UserError(f"{folder} holds no images.", "unlabelled")
        known = {row.source.name for row in listed}
        return [Row(File(path)) for path in paths if path not in known]

    def _hold_out(self, train: list[Row], listed: list[Row]) -> tuple[list[Row], list[Row]]:
        pool = self._checked(limited(train, self.limit and math.ceil(self.limit / (1 - self.holdout)), self.seed))
        chosen = held_out(pool, self.holdout, self.seed)
        if not chosen:
            raise UserError(
                "too few different images, or too few groups, to hold any out for validation. Add more.", "path"
            )
        untouched = (
            ' The test split is not used; data.validation = "test" would.'
            if any(r.split == "test" for r in listed)
            else ""
        )
        self.console.note(
            f"Holding out {len(chosen):,} training images for validation, by data.seed = {self.seed}.{untouched}"
        )
        kept = set(limited([row for row in pool if row not in chosen], self.limit, self.seed))
        return [row for row in pool if row in kept], [row for row in pool if row in chosen]

    def _checked(self, rows: list[Row]) -> list[Row]:
        """The rows that can be read, in the order of their contents."""
        results = scan([row.source for row in rows], getattr(self, "path", None), self.console)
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
                f"{len(faults):,} of the images can't be used. Fix them, or set data.skip_damaged = true.{listing}"
            )
        if faults:
            self.console.warn(f"leaving out {len(faults):,} of the images:{listing}")
        return sorted((row for row in rows if row.content), key=lambda row: (row.content, row.label or ""))

    def _without_copies_of(self, val: list[Row], train: list[Row]) -> list[Row]:
        """Unlabelled pools often take in the validation images. Labelled copies are the given split's, and stay."""
        validated = {row.content for row in val}
        kept = [row for row in train if row.content not in validated or row.label is not None] or train
        if len(kept) < len(train):
            self.console.note(f"Leaving out the unlabelled copies of validation images: {len(train) - len(kept):,}.")
        if copies := [row.source.name for row in kept if row.content in validated]:
            self.console.warn(f"validation has copies of these training images, which flatters it: {some(copies, 3)}.")
        return kept

    def _split(self, rows: list[Row], augment: Augment | None) -> ImageSplit:
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(self.classes)}
        if self.classes and (unknown := sorted(_labels(rows) - set(self.classes))):
            raise UserError(
                f"has classes that the run lacks: {some(unknown)}. {suggest(unknown[0], self.classes)}", "path"
            )
        labels = np.array([numbers.get(row.label, -1) for row in rows], np.int64)
        contents = digest(b"".join(row.content for row in rows))
        return ImageSplit([row.source for row in rows], labels, contents, augment, self.seed)

    def _balance(self, split: ImageSplit) -> None:
        """Every class gets the same total weight, and the labelled rows together keep theirs."""
        counts = np.bincount(split.labels[split.labelled])
        if self.balance == "none" or not counts.any():
            return
        weights = (counts.sum() / np.count_nonzero(counts) / counts.clip(min=1)).astype(np.float32)
        if self.balance == "weights":
            split.class_weights = weights
        else:
            split.sampling_weights = np.where(split.labelled, weights[split.labels], 1.0).astype(np.float64)


def _labels(rows: list[Row]) -> set[str]:
    return {row.label for row in rows if row.label is not None}


def _refuse_twins(classes: list[str]) -> None:
    """ "Cat" and "cat", or "1" and "1.0", are more often one class typed two ways than two classes."""
    spellings = defaultdict(list)
    for name in classes:
        plain = " ".join(name.casefold().split())
        spellings[plain.removesuffix(".0")].append(f'"{name}"')
    if twins := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        fix = "Spell each class one way or, if they really differ, list every class in data.class_order."
        raise UserError(f"these classes differ only in spelling: {some(twins)}. {fix}", "path")
