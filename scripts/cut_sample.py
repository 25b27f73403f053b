"""Cuts the `sample` data set from Fashion-MNIST.

apt-get install dataset-fashion-mnist
python scripts/cut_sample.py /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np

CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
TARGET = Path(__file__).parent.parent / "plugins/kdforge_plugins/vision/datasets/fashion_mnist/sample.npz"


def read(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def first_of_each_class(labels: np.ndarray, count: int) -> np.ndarray:
    """The classes take turns, so that any first part of the result is balanced too."""
    return np.stack([np.flatnonzero(labels == label)[:count] for label in range(len(CLASSES))], axis=1).ravel()


def main(folder: Path) -> None:
    arrays = {"classes": np.array(CLASSES)}
    for split, part, each in (("train", "train", 400), ("val", "t10k", 150)):
        images, labels = read(folder, part)
        rows = first_of_each_class(labels, each)
        arrays |= {f"{split}_images": images[rows], f"{split}_labels": labels[rows]}
    np.savez_compressed(TARGET, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
