"""Labels from one folder for each class, optionally under train, val and test."""

from collections import Counter
from typing import NamedTuple

from normlab.datasets.format import SPLITS
from normlab.datasets.labels import TRAIN, usual_spellings
from normlab.datasets.names import some_of, split_named_by
from normlab.errors import Invalid

LAYOUT = (
    "Put the images in one folder for each class, optionally under train, val and test, "
    "or add a table of their file names and labels."
)
MOST_STRAYS, SHARE_OF_STRAYS = 3, 0.02

Paths = dict[str, list[str]]
"""The parts of each folder's path that are still to be explained."""


class Place(NamedTuple):
    split: int
    label: str


def place_by_folder(images: list[str]) -> dict[str, Place]:
    """Those of the images that lie in a class's folder."""
    counts = Counter(name.rpartition("/")[0] for name in images)
    places = _place_folders(_unwrapped(counts))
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
    return {name: Place(split, usual[label]) for name, (split, label) in places.items()}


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


def _place_folders(paths: Paths) -> dict[str, Place]:
    # A class may be called "train" too, but only a split holds several folders.
    nested = {(path[0], path[1]) for path in paths.values() if path[1:]}
    subfolders = Counter(outer for outer, _ in nested)
    splits = {name for name, count in subfolders.items() if count > 1 and split_named_by(name)}
    if splits:
        if strays := sorted({path[0] for path in paths.values() if not split_named_by(path[0])}):
            raise Invalid.at(
                "file", f"{some_of(strays)} beside {some_of(sorted(splits))} is no split. {LAYOUT}"
            )
        return {
            folder: Place(SPLITS.index(split_named_by(path[0]) or "train"), path[1])
            for folder, path in paths.items()
            if path[1:]
        }

    # In 2023/cat, 2023/dog, 2024/cat and 2024/dog, either level could be the classes.
    inner = Counter(name for _, name in nested)
    if len(repeated := sorted(name for name, count in inner.items() if count > 1)) > 1:
        raise Invalid.at("file", f"The folders {some_of(repeated)} recur inside other folders. {LAYOUT}")
    if all(split_named_by(path[0]) for path in paths.values()):
        raise Invalid.at("file", f"The images are not in folders that name their classes. {LAYOUT}")
    return {folder: Place(TRAIN, path[0]) for folder, path in paths.items()}
