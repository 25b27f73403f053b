"""Lines that the recipes for encoders share."""

from pathlib import Path

from kdforge import Candidate


def vector_file(name: str) -> Candidate | None:
    """The teacher of this name, if it is a file of vectors."""
    if not name.lower().endswith((".npy", ".parquet")):
        return None
    return Candidate("teacher", Path(name).name, {"use": "vectors", "path": Path(name).absolute().as_posix()})
