"""Streams a saved student's embeddings to a file."""

from collections.abc import Iterator
from itertools import batched, chain
from pathlib import Path
from typing import Any

import numpy as np

from kdforge.runtime.console import Console
from kdforge.runtime.errors import UserError
from kdforge.runtime.extras import require
from kdforge.runtime.files import PathLike, replacing
from kdforge.workflows.predict import Predictor

_GROUP_ROWS = 8192  # of a Parquet file

Batches = Iterator[tuple[list[str], np.ndarray]]


def embed(
    folder: PathLike,
    items: Any,
    out: PathLike,
    *,
    column: str | None = None,
    dimensions: int | None = None,
    quiet: bool = False,
    trust_code: bool = False,
) -> Path:
    """Write a row for each sample to a new .npy or .parquet file, as `kdforge embed` does. Returns its path.

    `items` are as for `predict`.
    """
    console = Console(quiet)
    path = new_vector_file(out)
    write_embeddings(Predictor(folder, console, trust_code), items, path, column, dimensions, console)
    return path


def new_vector_file(out: PathLike) -> Path:
    path = Path(out)
    if path.suffix.lower() not in (".npy", ".parquet"):
        raise UserError(f"{out} should end in .npy or .parquet.")
    if path.exists():
        raise UserError(f"{out} already exists. Name a new file.")
    if path.suffix.lower() == ".parquet":
        require("pyarrow", "embedding", key="")
    return path


def write_embeddings(
    predictor: Predictor, items: Any, path: Path, column: str | None, dimensions: int | None, console: Console
) -> None:
    task = predictor.task
    if column:
        task.read_column(column)
    # Reading everything first finds a bad file before the long work. An iterator can be read only once.
    count = 0 if isinstance(items, Iterator) else sum(1 for _ in task.samples_in(items))
    with console.progress("Embedding", count) as meter, replacing(path) as draft:

        def batches() -> Batches:
            for names, embeddings in predictor.embeddings(items):
                embeddings = embeddings if dimensions is None else task.shortened(embeddings, dimensions)
                yield names, embeddings.flatten(1).float().contiguous().numpy()
                meter.total = max(meter.total, meter.done + len(names))
                meter.advance(len(names))

        if path.suffix.lower() == ".npy":
            _write_npy(draft, batches())
        else:
            _write_parquet(draft, batches(), task.named_by)
    console.note(f"Wrote {meter.done:,} vectors to {path}")


def _write_npy(path: Path, batches: Batches) -> None:
    """NumPy leaves room in a header for the first axis to grow, so it is written again once that is known."""
    with path.open("wb") as file:
        rows, header = 0, dict[str, Any]()
        for _, vectors in batches:
            if not rows:
                header = np.lib.format.header_data_from_array_1_0(vectors)
                np.lib.format.write_array_header_1_0(file, header)
            file.write(vectors.data)
            rows += len(vectors)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, header["shape"][1])})


def _write_parquet(path: Path, batches: Batches, named_by: str) -> None:
    import pyarrow
    from pyarrow import parquet

    def record(names: list[str], vectors: np.ndarray) -> Any:
        texts = [name.encode(errors="replace") for name in names]
        lists = pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return pyarrow.record_batch({named_by: pyarrow.array(texts, pyarrow.string()), "embedding": lists})

    records = (record(*batch) for batch in batches)
    first = next(records)
    with parquet.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        for group in batched(chain([first], records), -(-_GROUP_ROWS // len(first)), strict=False):
            writer.write_table(pyarrow.Table.from_batches(group))
