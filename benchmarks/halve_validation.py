"""Cuts two jobs from class folders, `tuning` and `report`, with half of val/ each. Arguments: SOURCE TARGET."""

import shutil
import sys
from pathlib import Path

from cifar_jobs import copy


def main(source: Path, target: Path) -> None:
    for first, job in enumerate(("tuning", "report")):
        shutil.copytree(source / "train", target / job / "train")
        for folder in (source / "val").iterdir():
            copy(sorted(folder.iterdir())[first::2], target / job / "val" / folder.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
