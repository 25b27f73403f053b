"""Keeps the samples that a model has trained on, or was chosen on, out of every score."""

from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves

from kdforge.api.data import Dataset, Split
from kdforge.api.hashes import SampleHashes
from kdforge.data.order import in_chunks
from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.runtime.files import digest
from kdforge.runtime.tensors import bytes_of

_MOST_WITHHELD, _BATCH = 2000, 64


def union(records: list[SampleHashes | None]) -> SampleHashes | None:
    known = [record for record in records if record is not None]
    return reduce(or_, known) if known else None


def hashes_of(split: Split, spec: Any) -> SampleHashes | None:
    """Its own, or else those of its inputs, which is None if these change with the view."""

    def hashed(rows: np.ndarray, view: int) -> list[bytes]:
        parts = tree_leaves(split.inputs(rows, view, [spec]))
        return [bytes.fromhex(digest(*(bytes_of(part[row]) for part in parts))) for row in range(len(rows))]

    if split.hashes is None:
        chunks = in_chunks(np.arange(len(split)), _BATCH)
        if hashed(chunks[0], 0) == hashed(chunks[0], 1):
            split.hashes = SampleHashes.of([each for rows in chunks for each in hashed(rows, 0)])
    return split.hashes


def trained_on(split: Split, spec: Any, inherited: SampleHashes | None) -> SampleHashes | None:
    """A run's own training samples, and those of the models that it starts from."""
    own = hashes_of(split, spec)
    return own and union([own, inherited])


def seen_rows(split: Split, trained: SampleHashes | None, spec: Any) -> np.ndarray:
    hashes = trained and hashes_of(split, spec)
    return hashes.among(trained) if hashes and trained else np.zeros(len(split), bool)


def leave_out(data: Dataset, seen: np.ndarray, whom: str, console: Console) -> None:
    """Drop the `seen` rows of `val`, and say so."""
    if not seen.any():
        return
    if seen.all() or (data.val.labelled.any() and not data.val.labelled[~seen].any()):
        raise UserError(f"{whom} trained on every sample that could be scored here, or on a copy. Give other data.")
    rows, hashes = np.flatnonzero(~seen), data.val.hashes
    data.val = data.val.subset(rows)
    data.val.hashes = hashes and hashes[rows]
    data.left_out = {**data.left_out, "trained_on": int(seen.sum())}
    add_finding(data, f"The scores leave out {seen.sum():,} samples that {whom} trained on.", console)


def validation_contents(data: Dataset) -> dict[str, str]:
    return {name: value for name, value in data.contents().items() if "validation" in name}


def add_finding(data: Dataset, sentence: str, console: Console) -> None:
    if sentence not in data.findings:
        data.findings += (sentence,)
        console.note(sentence)


def withhold(split: Split, share: float) -> np.ndarray:
    """Training rows to make a choice on, in whole groups: labelled ones, where there are any."""
    rows = np.flatnonzero(split.labelled) if split.labelled.any() else np.arange(len(split))
    groups = rows if split.groups is None else split.groups[rows]
    names, sizes = np.unique(groups, return_counts=True)
    room, taken = min(max(2, int(share * len(rows))), _MOST_WITHHELD), []
    for number in np.random.default_rng(0).permutation(len(names)):
        if sizes[number] <= room:
            room -= sizes[number]
            taken.append(names[number])
    return rows[np.isin(groups, taken or names[sizes.argmin()])]


def set_aside(data: Dataset, tuning: float | None, most_samples: int | None, console: Console) -> None:
    """Apply a recipe's keys of those names. A smaller `most_samples` takes a part of what a larger one takes."""
    if not (tuning or most_samples):
        return
    whole = data.train
    withheld = withhold(whole, tuning) if tuning else np.zeros(0, int)
    queue = np.random.default_rng(0).permutation(len(whole))
    queue = queue[np.argsort(~whole.labelled[queue], kind="stable")]
    rows = np.sort(queue[~np.isin(queue, withheld)][:most_samples])
    if len(rows) == len(whole):
        return
    if len(rows) < 2:
        raise UserError("leaves too few samples to train on.", "tuning")
    data.train = whole.training_subset(rows)
    data.train.hashes = whole.hashes  # what the student was chosen on is no more unseen than what it trained on
    data.train.groups = None if whole.groups is None else whole.groups[rows]
    if tuning:
        data.val, data.val_name = whole.subset(withheld), "holdout"
        add_finding(data, f"The scores are on {len(withheld):,} withheld training samples.", console)
    if len(rows) + len(withheld) < len(whole):
        add_finding(data, f"Training takes only {len(rows):,} of the {len(whole):,} samples.", console)
