"""Finds the images of a large folder that lie nearest to a task's own, a part of the folder at a time."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from kdforge_plugins.tables.files import files_under
from kdforge_plugins.vision.datasets.files import is_image

AT_ONCE, MOST_QUERIES = 20_000, 10_000
_SPARE = 8  # queries share neighbours, so each keeps this many times its share


def parts_of(pool: Path) -> Iterator[tuple[str, ...]]:
    return batched((path for _, path in files_under(pool) if is_image(path)), AT_ONCE, strict=False)


def nearest(queries: Tensor, parts: Iterable[tuple[list[str], Callable[[], Tensor]]], count: int) -> list[str]:
    """Each query's nearest image by cosine, then each one's second nearest, and so on, up to `count` in all.

    `parts` gives names with their embeddings. Only each query's nearest are kept from one part to the next.
    """
    from sklearn.neighbors import NearestNeighbors

    centre, depth = queries.mean(0), _SPARE * -(-count // len(queries))
    directions = F.normalize(queries - centre).numpy()
    gaps, names = np.zeros((len(queries), 0), np.float32), np.zeros((len(queries), 0), object)
    for own, embed in parts:
        index = NearestNeighbors(algorithm="brute").fit(F.normalize(embed() - centre).numpy())
        found, places = index.kneighbors(directions, min(depth, len(own)))
        gaps, names = np.hstack([gaps, found]), np.hstack([names, np.array(own, object)[places]])
        best = gaps.argsort(1, kind="stable")[:, :depth]
        gaps, names = np.take_along_axis(gaps, best, 1), np.take_along_axis(names, best, 1)
    by_rank = np.take_along_axis(names, gaps.argsort(0, kind="stable"), 0).T
    return list(dict.fromkeys(by_rank.ravel()))[:count]
