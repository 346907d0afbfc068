"""Labels from one folder for each class, optionally under train, val and test."""

import re
from collections import Counter
from typing import NamedTuple

from normlab.datasets.format import SPLITS
from normlab.datasets.labels import TRAIN, usual_spellings
from normlab.datasets.names import in_natural_order, some_of, split_named_by
from normlab.errors import Invalid

LAYOUT = (
    "Put the images in one folder for each class, optionally under train, val and test, "
    "or add a table of their file names and labels."
)
MOST_STRAYS, SHARE_OF_STRAYS = 3, 0.02
# What people call the folder of one delivery: 2023, 2023-05-01, 20230501_lab or batch 2.
_BATCH = re.compile(
    r"(19|20)\d\d(\d\d|\d{4})?([ ._-].*)?|\d\d?[._-]\d\d?[._-](19|20)\d\d"
    r"|(batch|part|session|run|round|day|week|upload)[ _-]?\d+",
    re.IGNORECASE,
)

Paths = dict[str, list[str]]
"""The parts of each folder's path that are still to be explained."""


class Place(NamedTuple):
    split: int
    label: str


class UnclearLevel(Invalid):
    """The folders of two levels could each be the classes."""


def place_by_folder(images: list[str], level: int | None, decisions: list[str]) -> dict[str, Place]:
    """Those of the images that lie in a class's folder. `level` counts from the outermost, which is 1."""
    counts = Counter(name.rpartition("/")[0] for name in images)
    places = _place_folders(_unwrapped(counts), level, decisions)
    return {name: place for name in images if (place := places.get(name.rpartition("/")[0]))}


def in_one_spelling(places: dict[str, Place], warnings: list[str]) -> dict[str, Place]:
    """train/circle and test/Circle are one class. Two folders side by side are two, as Aa and AA can be."""
    usual = usual_spellings(Counter(place.label for place in places.values()))
    others = [spelling for spelling, label in usual.items() if spelling != label]
    if not others:
        return places
    folders = set(places.values())
    pairs = f"{some_of(others)} differ from {some_of([usual[other] for other in others])} only in spelling"
    if len({(split, usual[label]) for split, label in folders}) < len(folders):
        warnings.append(
            f"The folders {pairs}. They lie side by side, so they were kept as classes of their own."
        )
        return places
    warnings.append(f"The folders {pairs}, and joined those classes.")
    return {name: place._replace(label=usual[place.label]) for name, place in places.items()}


def _unwrapped(counts: Counter[str]) -> Paths:
    """Without the folders around the dataset, and without a few stray pictures beside it."""
    paths = {folder: [part.strip() for part in folder.split("/")] for folder in counts if folder}
    while True:
        strays = _stray_folders(paths, counts)
        paths = {folder: path for folder, path in paths.items() if path[0] not in strays}
        if len({path[0] for path in paths.values()}) != 1 or not any(path[1:] for path in paths.values()):
            return paths
        paths = {folder: path[1:] for folder, path in paths.items() if path[1:]}


def _stray_folders(paths: Paths, counts: Counter[str]) -> set[str]:
    """As docs/ with one picture is, beside images/ with its classes, or beside train/ and test/."""
    subfolders = Counter(outer for outer, _ in {(path[0], "/".join(path[1:])) for path in paths.values()})
    branching = {name for name, count in subfolders.items() if count > 1}
    if len(branching) != 1 and not (branching and all(map(split_named_by, branching))):
        return set()
    flat = {name for name in subfolders if name not in branching and not split_named_by(name)}
    beside = sum(counts[folder] for folder, path in paths.items() if path[0] in flat)
    smallest = min(counts[folder] for folder, path in paths.items() if path[0] in branching)
    is_few = beside <= max(MOST_STRAYS, SHARE_OF_STRAYS * counts.total())
    return flat if is_few and (beside <= smallest or len(branching) > 1) else set()


def _place_folders(paths: Paths, level: int | None, decisions: list[str]) -> dict[str, Place]:
    # A class may be called "train" too, but only a split holds several folders.
    subfolders = Counter(outer for outer, _ in _nested(paths))
    splits = {name for name, count in subfolders.items() if count > 1 and split_named_by(name)}
    if splits and (strays := sorted(name for name in _names_at(paths, 0) if not split_named_by(name))):
        if not _are_splits(_names_at(paths, 1)) and not _are_batches(_names_at(paths, 1)):
            raise Invalid.at(
                "file", f"{some_of(strays)} beside {some_of(sorted(splits))} is no split. {LAYOUT}"
            )
    elif not splits and all(map(split_named_by, _names_at(paths, 0))):
        raise Invalid.at("file", f"The images are not in folders that name their classes. {LAYOUT}")

    classes = _class_level(paths) if level is None else level - 1
    levels = [each for each in range(classes + 2) if each != classes]
    for each in levels:
        if level is None and len(names := _names_at(paths, each)) > 1 and _are_batches(names):
            decisions.append(
                f"The folders {some_of(in_natural_order(names))} were not taken as the classes. "
                f"If they are, set `label` to {each + 1}."
            )
    split_level = next((each for each in levels if _are_splits(_names_at(paths, each))), None)

    def split_of(path: list[str]) -> int:
        named = split_named_by(path[split_level]) if split_level is not None and path[split_level:] else None
        return SPLITS.index(named) if named else TRAIN

    return {folder: Place(split_of(path), path[classes]) for folder, path in paths.items() if path[classes:]}


def _class_level(paths: Paths) -> int:
    """In 2023/cat, 2023/dog, 2024/cat and 2024/dog, only the names tell which level has the classes."""
    inside = {folder: path[1:] for folder, path in paths.items() if path[1:]}
    outer, inner = _names_at(paths, 0), _names_at(paths, 1)
    if _are_splits(outer) and inside:
        return 1 + (_class_level(inside) if _recur(inside) and _are_batches(inner) else 0)
    if not _recur(paths):
        return 0
    may_be_inner = not _are_splits(inner) and not _are_batches(inner)
    if _are_batches(outer) and (may_be_inner or any(path[2:] for path in paths.values())):
        return 1 + _class_level(inside)
    if _are_splits(inner) or (_are_batches(inner) and not _are_batches(outer)):
        return 0
    raise UnclearLevel.at(
        "label",
        f"The folders {some_of(in_natural_order(inner))} recur inside {some_of(in_natural_order(outer))}, so "
        "either could be the classes. Set `label` to their level: 1 is that of the outermost folders.",
    )


def _nested(paths: Paths) -> set[tuple[str, str]]:
    return {(path[0], path[1]) for path in paths.values() if path[1:]}


def _recur(paths: Paths) -> bool:
    """Whether several names of the second level are each found in several folders of the first."""
    return sum(count > 1 for count in Counter(inner for _, inner in _nested(paths)).values()) > 1


def _names_at(paths: Paths, level: int) -> set[str]:
    return {path[level] for path in paths.values() if path[level:]}


def _are_splits(names: set[str]) -> bool:
    return bool(names) and all(map(split_named_by, names))


def _are_batches(names: set[str]) -> bool:
    return bool(names) and all(map(_BATCH.fullmatch, names))
