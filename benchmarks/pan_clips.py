"""Makes clips from ImageNet photographs, each a pan and zoom over one. Arguments: SOURCE TARGET.

SOURCE holds the photographs and a `labels.csv` of their `path` and ImageNet-1k `label`. The classes are animal and
thing. A photograph gives one clip, and every fourth is for validation.
"""

import csv
import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image

FRAMES, SIDE, FIRST_THING = 8, 160, 398


def write_clip(photograph: Image.Image, folder: Path, draw: random.Random) -> None:
    def stop() -> tuple[float, float, float]:
        side = draw.uniform(0.35, 0.9) * min(photograph.size)
        return draw.uniform(0, photograph.width - side), draw.uniform(0, photograph.height - side), side

    folder.mkdir(parents=True)
    stops, moments = np.array([stop() for _ in range(3)]), np.linspace(0, 2, FRAMES)
    for number, (left, top, side) in enumerate(np.stack([np.interp(moments, range(3), x) for x in stops.T], 1)):
        frame = photograph.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
        frame.save(folder / f"{number}.jpg", quality=92)


def main(source: Path, target: Path) -> None:
    with (source / "labels.csv").open() as table:
        for number, row in enumerate(csv.DictReader(table)):
            split, kind = (
                "val" if number % 4 == 0 else "train",
                "thing" if int(row["label"]) >= FIRST_THING else "animal",
            )
            folder = target / split / kind / Path(row["path"]).stem
            write_clip(Image.open(source / row["path"]).convert("RGB"), folder, random.Random(number))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
