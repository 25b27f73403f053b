"""Samples known by their contents, so that copies can be found wherever they lie and whatever they are called."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MOST_SKETCH_GAP = 3.5  # root mean square, of 255
_MOST_HASH_GAP = 3 / 16  # of the bits
_CROWD = 32
_AT_ONCE = 65_536


@dataclass(frozen=True, eq=False)
class SampleHashes:
    """A row for each of N samples.

    exact: (N,) uint64, equal for copies. perceptual: (N, bytes), a hash that few bits of change in a near copy.
    sketch: (N, bytes), a few coarse means, which hardly change either. Both have no columns where there are no near
    copies to find.
    """

    exact: np.ndarray
    perceptual: np.ndarray
    sketch: np.ndarray

    @classmethod
    def of(cls, hashes: list[bytes]) -> Self:
        """For exact copies only, from a hash of 8 or more bytes for each sample."""
        nothing = np.zeros((len(hashes), 0), np.uint8)
        return cls(np.frombuffer(b"".join(each[:8] for each in hashes), "<u8"), nothing, nothing)

    def __len__(self) -> int:
        return len(self.exact)

    def __getitem__(self, rows: np.ndarray) -> SampleHashes:
        return SampleHashes(self.exact[rows], self.perceptual[rows], self.sketch[rows])

    def __or__(self, other: SampleHashes) -> SampleHashes:
        """Each sample once, with this one's columns."""
        exact, rest = np.concatenate([self.exact, other.exact]), []
        for own, given in ((self.perceptual, other.perceptual), (self.sketch, other.sketch)):
            fits = self._is_comparable(other)
            rest.append(np.concatenate([own, given if fits else np.zeros((len(other), own.shape[1]), np.uint8)]))
        return SampleHashes(exact, *rest)._distinct()

    def among(self, other: SampleHashes) -> np.ndarray:
        """For each sample, whether `other` holds a copy or a near copy of it."""
        return np.isin(self.exact, np.concatenate([other.exact, self._near(other)[0]]))

    def clusters(self) -> np.ndarray:
        """For each sample, a number that it shares with its copies, its near copies, and theirs."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        distinct, places = np.unique(self.exact, return_inverse=True)
        pairs = tuple(np.searchsorted(distinct, side) for side in self._near(self))
        links = coo_array((np.ones(len(pairs[0]), bool), pairs), shape=(len(distinct),) * 2)
        return connected_components(links, directed=False)[1][places]

    def _distinct(self) -> SampleHashes:
        return self[np.unique(self.exact, return_index=True)[1]]

    def _is_comparable(self, other: SampleHashes) -> bool:
        return (self.perceptual.shape[1], self.sketch.shape[1]) == (other.perceptual.shape[1], other.sketch.shape[1])

    def _near(self, other: SampleHashes) -> tuple[np.ndarray, np.ndarray]:
        """The `exact` hashes of each pair of near copies. Sketches find the candidates without trying every pair.

        A sample that is like a whole crowd is a copy of none: hashes can't tell such data apart.
        """
        from scipy.spatial import KDTree

        pairs = [(self.exact[:0], other.exact[:0])]
        if len(other) and self.sketch.shape[1] and self._is_comparable(other):
            sought, known = self._distinct(), other._distinct()
            tree, reach = KDTree(known.sketch), _MOST_SKETCH_GAP * self.sketch.shape[1] ** 0.5
            for start in range(0, len(sought), _AT_ONCE):
                gaps, nearest = tree.query(sought.sketch[start : start + _AT_ONCE], _CROWD, distance_upper_bound=reach)
                rows, ranks = np.nonzero(np.isfinite(gaps))
                found = nearest[rows, ranks]
                bits = np.bitwise_count(sought.perceptual[start + rows] ^ known.perceptual[found]).sum(1)
                alike = bits <= _MOST_HASH_GAP * 8 * self.perceptual.shape[1]
                alike &= np.bincount(rows, alike)[rows] < _CROWD * 3 // 4
                pairs.append((sought.exact[start + rows[alike]], known.exact[found[alike]]))
        left, right = map(np.concatenate, zip(*pairs, strict=True))
        return left, right
