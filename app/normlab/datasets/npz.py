"""NumPy's .npz: `x` and `y`, or a pair for each split. Nothing is ever unpickled."""

import re
from pathlib import Path, PurePosixPath

from numpy.lib import format as npy

from normlab.datasets.archive import Files
from normlab.datasets.arrays import Arrays, StoredArray, read_arrays
from normlab.datasets.format import SplitName
from normlab.datasets.names import SPLIT_SPELLINGS, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.writer import Samples
from normlab.errors import Invalid

ROLES = {"x": "x", "images": "x", "y": "y", "labels": "y"}
EXPECTED = "Name the arrays x and y, or x_train and y_train with optional _val and _test pairs."


def holds_samples(files: Files) -> bool:
    """Whether an array is named as samples are. A mean.npy beside images is not."""
    return any((key := _split_and_role(name)) and key[1] == "x" for name in files.names)


def read_npz(files: Files, options: DatasetOptions) -> Samples:
    def unpaired(split: SplitName) -> Invalid:
        found = some_of([PurePosixPath(entry).stem for entry in files.names])
        return Invalid.at("file", f"There is no pair of arrays for {split} among {found}. {EXPECTED}")

    return read_arrays(find_arrays(files), options, unpaired)


def find_arrays(files: Files) -> Arrays:
    found: dict[str, dict[SplitName, StoredArray]] = {"x": {}, "y": {}}
    unused = []
    for entry in files.names:
        name = entry.removesuffix(".npy")
        if not (key := _split_and_role(entry)):
            unused.append(name)
            continue
        split, role = key
        if split in found[role]:
            raise Invalid.at("file", f"{found[role][split].name} and {name} mean the same. {EXPECTED}")
        found[role][split] = open_array(files.path(entry), name)
    return Arrays(
        found["x"], found["y"], [f"These arrays were not used: {some_of(unused)}."] if unused else []
    )


def _split_and_role(entry: str) -> tuple[SplitName, str] | None:
    """Takes x, X_train, train_x and train_images alike."""
    words = re.split(r"[_-]", PurePosixPath(entry).stem.strip().lower()) if entry.endswith(".npy") else []
    match sorted(words, key=lambda word: word not in ROLES):
        case [role] if role in ROLES:
            return "train", ROLES[role]
        case [role, split] if role in ROLES and split in SPLIT_SPELLINGS:
            return SPLIT_SPELLINGS[split], ROLES[role]
    return None


def open_array(path: Path, name: str) -> StoredArray:
    with path.open("rb") as file:
        try:
            version = npy.read_magic(file)
            read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(file)
        except ValueError as error:
            raise Invalid.at("file", f"{name} is not a NumPy array: {error}") from None
        if dtype.hasobject:
            raise Invalid.at(
                "file",
                f"{name} holds pickled Python objects, which are never loaded. "
                "Save it as numbers or text, with .astype('float32') or .astype(str).",
            )
        return StoredArray(name, path, file.tell(), shape, dtype, "F" if is_fortran else "C")
