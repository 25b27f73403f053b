"""Seeded subsets and validation splits, which keep each class's share."""

import hashlib
import os
import random
from collections import Counter, defaultdict
from collections.abc import Sequence

from kdforge_plugins.datasets.rows import Row


def limited(rows: Sequence[Row], limit: int | None, seed: int) -> list[Row]:
    """At most `limit` rows, with one of each class first. Chosen by file name, so the others are never opened."""
    if limit is None or len(rows) <= limit:
        return list(rows)

    def lot(row: Row) -> bytes:
        name = row.source.name.rpartition(os.sep)[2]
        return hashlib.sha256(f"{seed}/{row.label}/{name}".encode(errors="surrogateescape")).digest()

    totals, seen = Counter(row.label for row in rows), Counter[str | None]()
    ranked = []
    for row in sorted(rows, key=lot):
        ranked.append((seen[row.label] / totals[row.label], row))
        seen[row.label] += 1
    return [row for _, row in sorted(ranked, key=lambda pair: pair[0])[:limit]]


def held_out(rows: Sequence[Row], share: float, seed: int) -> set[Row]:
    """About `share` of each class. A group, and all copies of an image, go together; each class keeps a row."""
    has_labels = any(row.label is not None for row in rows)
    totals = Counter(row.label for row in rows if row.label is not None or not has_labels)
    wanted = {label: max(1, round(share * total)) for label, total in totals.items()}
    clusters = _clusters(rows)
    random.Random(seed).shuffle(clusters)
    taken, chosen = Counter[str | None](), set[Row]()
    for strict in (True, False):  # then, where groups are too large to fit well, any that brings a missing class
        for cluster in clusters:
            counts = Counter(row.label for row in cluster if row.label in totals)
            if (
                cluster[0] in chosen
                or not counts
                or any(taken[label] + n >= totals[label] for label, n in counts.items())
            ):
                continue
            gain = sum(
                abs(wanted[label] - taken[label]) - abs(wanted[label] - taken[label] - n) for label, n in counts.items()
            )
            if gain > 0 if strict else all(taken[label] == 0 for label in counts):
                taken.update(counts)
                chosen.update(cluster)
    return chosen


def _clusters(rows: Sequence[Row]) -> list[list[Row]]:
    """Rows joined by a group or by their contents."""
    parent: dict[bytes | str, bytes | str] = {}

    def root(key: bytes | str) -> bytes | str:
        while (above := parent.get(key, key)) != key:
            parent[key], key = parent.get(above, above), above
        return key

    for row in rows:
        if row.group is not None:
            parent[root(row.content)] = root(row.group)
    clusters = defaultdict(list)
    for row in rows:
        clusters[root(row.content)].append(row)
    return list(clusters.values())
