"""A file of vectors as a teacher."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from kdforge import Model, ModelContext, Outputs, Teacher, UserError, digest, require, suggest
from kdforge_plugins.embed.dataset import Listed, Listing, PlaceSpec
from kdforge_plugins.tables.rows import some


class _Vectors(Model):
    input_form, unrounded = PlaceSpec(), ("embedding",)
    vectors: Tensor

    def __init__(self, vectors: Tensor, listing: Listing, name: str) -> None:
        super().__init__()
        self.register_buffer("vectors", vectors)
        self.name, self.order = name, digest(listing.names)  # so that the store's key covers whose vectors they are

    def forward(self, inputs: Tensor, wanted: Collection[str] = ()) -> Outputs:
        return Outputs(embedding=self.vectors[inputs])

    def why_missing(self, key: str) -> str:
        return "A file of vectors holds only the embedding."


def vectors_teacher(
    context: ModelContext,
    *,
    path: Annotated[Path, "a .npy file with a row for each sample, in the data's order, or a Parquet file"],
    column: Annotated[str | None, "Parquet's column of vectors; unset: its one column of lists"] = None,
    key: Annotated[str | None, 'its column of texts or paths; unset: found by its contents; "": go by order'] = None,
) -> Teacher:
    """Vectors that were computed elsewhere, as by a paid service. Parquet needs `kdforge[embedding]`."""
    if not isinstance(split := context.train, Listed):
        raise UserError("is for the embedding task. `kdforge init --task embedding` writes its recipe.", "use")
    listing = split.listing
    if path.suffix.lower() == ".parquet":
        vectors, names = _read_parquet(path, column, key, listing)
    else:
        vectors, names = _read_npy(path), None
    if names is not None:
        vectors = vectors[_rows_by_name(names, listing, path)]
    elif len(vectors) != len(listing.names):
        raise UserError(
            f"{path} has {len(vectors):,} rows, and the data has {len(listing.names):,} {listing.noun}, those for "
            "validation included. Give a row for each in the data's order, or a Parquet file that names them.",
            "path",
        )
    vectors = np.array(vectors, np.float32)
    if bad := np.flatnonzero(~np.isfinite(vectors).all(1) | ~vectors.any(1)).tolist():
        names = [f"{listing.names[row]!r:.60}" for row in bad[:1000]]
        raise UserError(f"{len(bad):,} vectors in {path} are zero or not finite: those of {some(names, 3)}.", "path")
    return Teacher(_Vectors(torch.from_numpy(vectors), listing, path.name))


def _read_npy(path: Path) -> np.ndarray:
    try:
        vectors = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} is no .npy file of numbers, and no .parquet file ({error}).", "path") from None
    if vectors.ndim != 2 or vectors.dtype.kind not in "fiu":
        raise UserError(f"{path} holds {vectors.dtype} of the shape {vectors.shape}, not (samples, width).", "path")
    return vectors


def _read_parquet(path: Path, column: str | None, key: str | None, listing: Listing) -> tuple[np.ndarray, Any]:
    """The vectors, and the samples' names unless they go by order."""
    arrow, parquet = (require(name, "embedding", "path") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        table = parquet.read_table(path)
    except (OSError, arrow.ArrowException) as error:
        raise UserError(f"can't read {path} ({error}).", "path") from None
    for option, name in (("column", column), ("key", key)):
        if name and name not in table.column_names:
            raise UserError(f'{path} has no column "{name}". {suggest(name, table.column_names)}'.strip(), option)
    lists = [
        each.name for each in table.schema if hasattr(each.type, "value_field") and each.name == (column or each.name)
    ]
    if len(lists) != 1:
        raise UserError(f"should name the column of {path} whose cells are vectors.", "column")
    cells = table[lists[0]].combine_chunks()
    values, lengths = (each.to_numpy(zero_copy_only=False) for each in (cells.flatten(), cells.value_lengths()))
    if values.dtype.kind not in "fiu" or not len(cells) or (lengths != lengths[0]).any():
        raise UserError(f'the cells of "{lists[0]}" in {path} are not all lists of equally many numbers.', "column")
    vectors = values.reshape(len(cells), -1)
    words = [each.name for each in table.schema if "string" in str(each.type) and each.name != lists[0]]
    columns = [list(map(str, table[name].to_pylist())) for name in (words if key is None else [key] if key else [])]
    return vectors, max(columns, key=lambda names: np.count_nonzero(_matched(names, listing) >= 0), default=None)


def _matched(names: list[str], listing: Listing) -> np.ndarray:
    """For each sample its row, or -1. A path may have more folders before it than the data's own."""
    rows = {name.strip(): row for row, name in enumerate(names)}
    if listing.noun == "images":
        paths = [PurePosixPath(name.replace("\\", "/")).parts for name in names]
        for depth in {name.count("/") + 1 for name in listing.names}:
            endings = ["/".join(parts[-depth:]) for parts in paths]
            counts = Counter(endings)
            rows = {ending: row for row, ending in enumerate(endings) if counts[ending] == 1} | rows
    return np.array([rows.get(name, -1) for name in listing.names])


def _rows_by_name(names: list[str], listing: Listing, path: Path) -> np.ndarray:
    rows = _matched(names, listing)
    if lost := [f"{listing.names[at]!r:.60}" for at in np.flatnonzero(rows < 0)]:
        advice = ' If its rows are in the data\'s order, set teacher.key = "".' * (len(names) == len(rows))
        raise UserError(f"{path} has no vector for {len(lost):,} {listing.noun}: {some(lost, 3)}.{advice}", "path")
    return rows
