"""Fewer views against a new one every epoch, paired over three seeds. Argument: a recipe on class folders."""

import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from common import hardware, print_header, print_row

import kdforge
from kdforge.engine.scores import paired_difference

RECIPE = Path(sys.argv[1])
TABLES = tomllib.loads(RECIPE.read_text())


def right(views: int, seed: int) -> list[bool]:
    with tempfile.TemporaryDirectory() as out:
        kdforge.run(RECIPE, set={"augment.views": views, "seed": seed, "report": False}, out=out, quiet=True)
        rows = kdforge.load(out).predict(RECIPE.parent / TABLES["data"]["path"] / "val")
    return [row["label"] == Path(row["path"]).parent.name for row in rows]


if __name__ == "__main__":
    print(hardware())
    print_header("Views", "Top-1", "Against one an epoch (95% interval)")
    epochs, scores = TABLES["train"]["epochs"], {}
    for views in (epochs, 4, 1):
        scores[views] = 100 * np.array([right(views, seed) for seed in range(3)], float)
        gap = paired_difference(kdforge.Task(), scores[views], scores[epochs])
        by_seed = scores[views].mean(1)
        top1 = f"{by_seed.mean():.1f} ± {by_seed.std(ddof=1):.1f}"
        print_row(views, top1, f"{gap.mean:+.1f} ({gap.low:+.1f} to {gap.high:+.1f})")
