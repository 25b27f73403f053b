"""Cuts the measured jobs from CIFAR-100 as class folders with 200 training images a class. Arguments: SOURCE TARGET."""

import random
import shutil
import sys
from pathlib import Path


def copy(files: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, folder)


def main(source: Path, target: Path) -> None:
    for number, name in enumerate(sorted(folder.name for folder in (source / "train").iterdir())):
        train, val = (sorted((source / split / name).iterdir()) for split in ("train", "val"))
        random.Random(name).shuffle(train)
        copy(train[:50], target / "many/train" / name)
        copy(train[50:], target / "many/train/unlabelled" / name)
        copy(val, target / "many/val" / name)
        if number % 5 < 2:  # tuning has classes of its own, and sees no validation image
            job, held_out = ("few", val) if number % 5 == 0 else ("tuning", train[100:])
            copy(train[:100], target / job / "train" / name)
            copy(held_out, target / job / "val" / name)
        if number % 5 == 1:
            same = sorted(train[:100])
            copy(same[:25], target / "tuning_quarter/train" / name)
            copy(same[25:], target / "tuning_quarter/train/unlabelled" / name)
            copy(train[100:], target / "tuning_quarter/val" / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
