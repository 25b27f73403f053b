"""What a sample's folders say: its split and its class."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from kdforge import UserError
from kdforge_plugins.tables.rows import SPLITS, UNLABELLED, some, split_in_name, words_of

Parts = tuple[str, ...]
Listing = list[tuple[Parts, str]]
"""Each sample's folders below the root, and its path."""

_CONTAINERS = {"images", "image", "imgs", "img", "jpg", "jpeg", "png", "jpegimages", "photos", "pictures", "data"}
_COMPANIONS = {"masks", "annotations", "labels", "trimaps", "segmentations", "thumbnails"}
_STOCK_NAMES = {"img", "dsc", "dscn", "dscf", "pxl", "dji", "gopr", "vid", "screenshot", "scan", "frame", "page", "pic"}
_STOCK_NAMES |= {"image", "photo", "picture", "sample", *SPLITS}

Level = int | Literal["path", "name"] | None


class Place(NamedTuple):
    path: str
    split: str
    label: str | None


@dataclass(frozen=True)
class Layout:
    """`unused` are the top folders and files outside the splits. `level` describes nested classes."""

    places: list[Place]
    unused: list[str]
    level: str = ""


def layout_of(found: Listing, level: Level = None, exclude: Collection[str] = ()) -> Layout:
    """`level` counts folders below the split from 1, or from the innermost as -1. "path" takes them all."""
    found = [(parts, path) for parts, path in found if set(exclude).isdisjoint(parts)]
    while (only := _only_folder(found)) and split_in_name(only, SPLITS) in (None, "train") and _wraps(found, only):
        found = [(parts[1:], path) for parts, path in found]
    splits = _decorated_splits(found) or split_folders(found)
    by_top: dict[str, Listing] = defaultdict(list)
    for parts, path in found:
        if not splits:
            by_top[""].append((parts, path))
        elif parts and parts[0] in splits:
            by_top[parts[0]].append((() if parts[0].lower() in UNLABELLED else parts[1:], path))
    by_top = {top: _unwrapped(listing, top) for top, listing in by_top.items()}
    folders: dict[str, Counter[Parts]] = defaultdict(Counter)
    for top, listing in by_top.items():
        folders[splits.get(top, "train")].update(parts for parts, _ in listing if _label(parts))
    classes, nesting = ({}, "") if level == "name" else _classes_of(folders, level)
    places = [
        Place(path, splits.get(top, "train"), class_in_name(path) if level == "name" else classes.get(parts))
        for top in by_top
        for parts, path in by_top[top]
    ]
    return Layout(places, _outside(found, splits), nesting)


def class_in_name(path: str) -> str | None:
    """What comes before a file's number, as in `cat.12.jpg` or `basset_hound_3.jpg`."""
    numbered = re.fullmatch(r"(\D*[^\W\d_])[\W_]*\d+\)?", Path(path).stem)
    return numbered[1] if numbered and _label((numbered[1],)) else None


def classes_in_names(paths: Iterable[str]) -> list[str]:
    """Empty unless nearly every name has one, they repeat, and no camera or program chose them."""
    counts = Counter(map(class_in_name, paths))
    classes = sorted(name for name in counts if name and _STOCK_NAMES.isdisjoint(words_of(name)))
    is_plain = len(classes) > 1 and sum(counts[name] for name in classes) >= max(0.9 * counts.total(), 3 * len(classes))
    return classes if is_plain else []


def top_level_layout(found: Listing) -> Layout:
    """Plain names for splits, and the first folder below as the class, which is how formats 1 and 2 read a folder."""
    splits = split_folders(found)
    places = [
        Place(path, splits[parts[0]], _label(parts) and _label(parts[1:]))
        if splits
        else Place(path, "train", _label(parts))
        for parts, path in found
        if not splits or (parts and parts[0] in splits)
    ]
    return Layout(places, _outside(found, splits))


def is_class_folder(parts: Parts) -> bool:
    """Whether the innermost of these folders could be a class by its name."""
    return bool(parts) and parts[-1].lower() not in _CONTAINERS and not split_in_name(parts[-1], SPLITS)


def _label(parts: Parts) -> str | None:
    return parts[0] if parts and parts[0].lower() not in UNLABELLED else None


def _outside(found: Listing, splits: Collection[str]) -> list[str]:
    return sorted({parts[0] if parts else Path(path).name for parts, path in found} - set(splits)) if splits else []


def _only_folder(found: Listing) -> str:
    tops = {parts[0] if parts else "" for parts, _ in found}
    return tops.pop() if len(tops) == 1 else ""


def _wraps(found: Listing, only: str) -> bool:
    """Whether the one folder that holds everything is more than a lone class."""
    return only.lower() in _CONTAINERS or bool(split_in_name(only, SPLITS)) or all(len(parts) > 1 for parts, _ in found)


def _unwrapped(listing: Listing, top: str) -> Listing:
    """Without folders that tell nothing, as in `train/train/cat/images`."""
    own = split_in_name(top, SPLITS)
    while (only := _only_folder(listing)) and (
        only.lower() in _CONTAINERS or only == top or (own and split_in_name(only, SPLITS) == own)
    ):
        listing = [(parts[1:], path) for parts, path in listing]
    return listing


def _decorated_splits(found: Listing) -> dict[str, str]:
    """Such as `seg_train` beside `seg_test`. One alone may be a class, as a train station or a test tube is."""
    tops = sorted({parts[0] for parts, _ in found if parts and parts[0].lower() not in UNLABELLED})
    splits = {top: split for top in tops if (split := split_in_name(top, SPLITS))}
    decorations = {tuple(word for word in words_of(top) if word not in SPLITS) for top in splits}
    is_plain = all(top.lower() in SPLITS for top in splits)
    if is_plain or len(set(splits.values())) < 2 or (len(decorations) > 1 and len(splits) < len(tops)):
        return {}
    _refuse_twice_named(splits)
    return splits | {parts[0]: "train" for parts, _ in found if parts and parts[0].lower() in UNLABELLED}


def split_folders(images: Listing) -> dict[str, str]:
    """The top folders that are splits, with what each is. Empty if they are classes, one of which may be "train"."""
    tops = sorted({parts[0] for parts, _ in images if parts})
    splits = {top: SPLITS[top.lower()] for top in tops if top.lower() in SPLITS}
    extra = {top: "train" for top in tops if top.lower() in UNLABELLED}
    others = [top for top in tops if top not in splits | extra]
    nested = any(len(parts) > 1 and parts[0] in splits for parts, _ in images)
    if not splits or (others and len(splits) == 1 and not nested):
        return {}
    if others and (len(splits) == 1 or not nested):
        raise UserError(
            f"can't tell whether {some(splits)} beside {some(others)} are splits or classes. "
            "Put all classes under train/, or name the other folders in data.exclude.",
            "path",
        )
    _refuse_twice_named(splits)
    return splits | extra


def _refuse_twice_named(splits: dict[str, str]) -> None:
    for split in set(splits.values()):
        if len(names := [top for top in splits if splits[top] == split]) > 1:
            raise UserError(f"{' and '.join(names)} both name the {split} split. Name one in data.exclude.", "path")


def _classes_of(folders: dict[str, Counter[Parts]], level: Level) -> tuple[dict[Parts, str], str]:
    """From each split's folders and their sizes, each folder's class. Also a sentence, if they are nested."""
    every = sum(folders.values(), Counter[Parts]())
    if level == "path":
        return {parts: "/".join(parts) for parts in every}, ""
    if isinstance(level, int) and level:
        return {
            parts: parts[min(level, len(parts)) - 1 if level > 0 else max(level, -len(parts))] for parts in every
        }, ""
    beside = sorted({name for parts in every for name in parts if name.lower() in _COMPANIONS})
    if beside and any(name.lower() in _CONTAINERS for parts in every for name in parts):
        fix = "Name them here to leave them out, or set data.class_level if they are."
        raise UserError(f"{some(beside)} beside the images don't look like classes. {fix}", "exclude")
    holders = _holders(every)
    inner, tops = set(holders.values()), sorted({parts[0] for parts in every})
    in_each = [{holders[parts] for parts in own} for own in folders.values() if own]
    is_shared = len(in_each) > 1 and any(len(parts) > 1 for parts in set.intersection(*in_each))
    if len(inner) == len(tops) or (len(in_each) > 1 and not is_shared):  # other splits have the same classes
        return {parts: parts[0] for parts in every}, ""
    names = sorted({parts[-1] for parts in inner})
    is_tree = len(names) == len(inner) and not any(parts[:at] in inner for parts in inner for at in range(len(parts)))
    if is_tree and (is_shared or not _are_numbered(parts[-1] for parts in inner if len(parts) > 1)):
        nesting = f"The classes are the innermost folders. data.class_level = 1 would give {some(tops, 3)}."
        return {parts: holder[-1] for parts, holder in holders.items()}, nesting
    raise UserError(
        f"the folders are nested, and more than one level could be the classes. Set this to 1 for the {len(tops):,} "
        f"outermost ({some(tops, 3)}), to -1 for the {len(names):,} innermost ({some(names, 3)}), or to "
        f'"path" for the {len(every):,} whole paths ({some(sorted(map("/".join, every)), 2)}).',
        "class_level",
    )


def _holders(sizes: Counter[Parts]) -> dict[Parts, Parts]:
    """The folder that each one counts as: itself, or one above it that holds most of its samples directly."""
    named = {parts: (parts[0], *(name for name in parts[1:] if name.lower() not in _CONTAINERS)) for parts in sizes}
    direct, total = Counter[Parts](), Counter[Parts]()
    for parts, size in sizes.items():
        direct[named[parts]] += size
        total.update(dict.fromkeys(_above(named[parts]), size))
    return {
        parts: next((outer for outer in _above(own) if 2 * direct[outer] >= total[outer]), own)
        for parts, own in named.items()
    }


def _above(parts: Parts) -> list[Parts]:
    return [parts[:length] for length in range(1, len(parts) + 1)]


def _are_numbered(names: Iterable[str]) -> bool:
    """As batches, videos and patients are."""
    numbered = [bool(re.search(r"\d", name)) for name in names]
    return 2 * sum(numbered) > len(numbered)
