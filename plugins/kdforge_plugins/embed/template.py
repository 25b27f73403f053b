"""Lines that the recipes for encoders share."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path

from kdforge import Candidate, Facts
from kdforge_plugins.classify.template import line


def vector_file(name: str) -> Candidate | None:
    """The teacher of this name, if it is a file of vectors."""
    if not name.lower().endswith((".npy", ".parquet")):
        return None
    return Candidate("teacher", Path(name).name, {"use": "vectors", "path": Path(name).absolute().as_posix()})


def loss_lines(facts: Facts, maps: Sequence[str] = ()) -> list[str]:
    """`maps` are the features to match besides the embedding."""
    if facts.get("own_space"):
        hint = f"hint = {{ features = {json.dumps([*maps, 'embedding'])}, weight = 1 }}"
        return ["[loss]", *line(hint, "the teacher's features, through a projection"), "rkd_distance = { weight = 2 }"]
    return [
        "[loss]",
        *line("align = {}", "the teacher's own vector"),
        *line("bank = { weight = 0.2 }", "its ranking of other samples"),
        *line(f"hint = {{ features = {json.dumps(list(maps))}, weight = 1 }}", "its last map", maps),
    ]


def dimensions_lines(data_table: str) -> list[str]:
    comment = "nested smaller spaces, in place of the teacher's"
    return line("# dimensions = [64, 128]", comment, "dimensions" not in tomllib.loads(data_table))
