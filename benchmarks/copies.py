"""How well near copies are found, and what the scan costs. Arguments: folders of images, or `sample`.

Without copies of its own, a data set's matches are false ones, so those across two classes are counted apart.
"""

import io
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import hardware, print_header, print_row
from PIL import Image

from kdforge import Console, DataContext
from kdforge_plugins.vision.datasets.folder import Folder
from kdforge_plugins.vision.datasets.sample import Sample
from kdforge_plugins.vision.images.decode import decode
from kdforge_plugins.vision.images.likeness import LEAST_SIDE, likeness, sample_hashes

CHANGED = 300


def saved_again(image: Image.Image, scale: float) -> bytes:
    file = io.BytesIO()
    image.resize([round(side * scale) for side in image.size]).save(file, "JPEG", quality=75)
    return likeness([decode(file, LEAST_SIDE)])


def main(names: list[str]) -> None:
    print(hardware())
    print_header("Data", "Images", "Matched", "With another class", "Found: JPEG 75", "And at 3/4 size", "Scan, s")
    context = DataContext(Console(quiet=True))
    for name in names:
        with tempfile.TemporaryDirectory() as os.environ["KDFORGE_CACHE"]:
            started = time.perf_counter()
            data = (
                Sample(context, labelled=4000, near_copies=True)
                if name == "sample"
                else Folder(context, path=Path(name))
            )
            seconds, rows = time.perf_counter() - started, data._checked(data.rows())
        hashes, labels = data.hashes_of(rows), np.array([row.label for row in rows])
        clusters = hashes.clusters()
        shared = [labels[clusters == each] for each in np.flatnonzero(np.bincount(clusters) > 1)]
        mixed = sum(len(each) for each in shared if len(set(each)) > 1)
        images = [row.source.image() for row in random.Random(0).sample(rows, CHANGED)]
        found = (
            sample_hashes([saved_again(each, scale) for each in images], True).among(hashes) for scale in (1, 0.75)
        )
        counts = (f"{count:,}" for count in (len(rows), sum(map(len, shared)), mixed))
        print_row(Path(name).name, *counts, *(f"{each.mean():.1%}" for each in found), f"{seconds:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
