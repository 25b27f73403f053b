"""Writes the tables of the manual's two jobs with other labels than one class.

    python benchmarks/value_jobs.py COCO BCCD OUT

COCO holds `images/{train,val}2017` beside YOLO's `labels` and `config.yaml`, and BCCD is in Pascal VOC's layout.
OUT gets `coco/labels.csv`, with each photograph's categories, and `bccd/counts.csv`, with its cells of each kind.
"""

import csv
import json
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import yaml

CELLS = ("RBC", "WBC", "Platelets")


def categories(root: Path):
    names = yaml.safe_load((root / "config.yaml").read_text())["names"]
    yield "path", "split", "labels"
    for split in ("train", "val"):
        for image in sorted((root / "images" / f"{split}2017").iterdir()):
            boxes = root / "labels" / f"{split}2017" / f"{image.stem}.txt"
            numbers = {int(line.split()[0]) for line in boxes.read_text().splitlines()} if boxes.exists() else set()
            yield image, split, json.dumps([names[number] for number in sorted(numbers)])


def counts(root: Path):
    yield "path", "split", *CELLS
    for split in ("train", "val"):
        for name in (root / "ImageSets/Main" / f"{split}.txt").read_text().split():
            found = Counter(each.text for each in ElementTree.parse(root / f"Annotations/{name}.xml").iter("name"))
            yield root / f"JPEGImages/{name}.jpg", split, *(found[cell] for cell in CELLS)


if __name__ == "__main__":
    coco, bccd, out = (Path(argument).absolute() for argument in sys.argv[1:])
    for name, rows in (("coco/labels.csv", categories(coco)), ("bccd/counts.csv", counts(bccd))):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with (out / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
