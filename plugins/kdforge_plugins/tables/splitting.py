"""Seeded subsets and validation splits, which keep each class's share."""

import hashlib
import os
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence, Set

from kdforge_plugins.tables.rows import Row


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


def clusters_of(rows: Sequence[Row], copies: Sequence[Hashable]) -> list[list[Row]]:
    """Rows joined by a group, or by having the same one of `copies`."""
    parent: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while (above := parent.get(key, key)) != key:
            parent[key], key = parent.get(above, above), above
        return key

    for row, copy in zip(rows, copies, strict=True):
        if row.group is not None:
            parent[root(copy)] = root(row.group)
    clusters = defaultdict(list)
    for row, copy in zip(rows, copies, strict=True):
        clusters[root(copy)].append(row)
    return list(clusters.values())


def held_out(clusters: list[list[Row]], share: float, seed: int, barred: Set[Row] = frozenset()) -> set[Row]:
    """About `share` of each class, in whole clusters with no `barred` row. Each class keeps a row.

    A cluster's place in the queue follows from its own group or contents, so other rows hardly move it.
    """

    def lot(cluster: list[Row]) -> bytes:
        groups = [row.group.encode(errors="surrogateescape") for row in cluster if row.group is not None]
        return hashlib.sha256(f"{seed}/".encode() + min(groups or [row.likeness[:8] for row in cluster])).digest()

    return _taken(clusters, sorted((each for each in clusters if barred.isdisjoint(each)), key=lot), share, any)


def held_out_in_format_1(rows: Sequence[Row], share: float, seed: int) -> set[Row]:
    clusters = clusters_of(rows, [row.content for row in rows])
    random.Random(seed).shuffle(clusters)
    return _taken(clusters, clusters, share, all)


def _taken(
    clusters: list[list[Row]], queue: list[list[Row]], share: float, of_its_classes: Callable[[Iterable[bool]], bool]
) -> set[Row]:
    totals = Counter(row.label for cluster in clusters for row in cluster)
    if len(totals) > 1:
        del totals[None]
    wanted = {label: max(1, round(share * total)) for label, total in totals.items()}
    taken, chosen = Counter[str | None](), set[Row]()
    for strict in (True, False):  # then, where groups are too large to fit well, those that bring a missing class
        for cluster in queue:
            counts = Counter(row.label for row in cluster if row.label in totals)
            if cluster[0] in chosen or not counts or any(taken[y] + n >= totals[y] for y, n in counts.items()):
                continue
            gain = sum(abs(wanted[y] - taken[y]) - abs(wanted[y] - taken[y] - n) for y, n in counts.items())
            if gain > 0 if strict else of_its_classes(taken[label] == 0 for label in counts):
                taken.update(counts)
                chosen.update(cluster)
    return chosen
