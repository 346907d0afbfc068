"""NumPy's .npz: `x` and `y`, or a pair for each split. Nothing is ever unpickled."""

import re
from pathlib import PurePosixPath

from numpy.lib import format as npy

from normlab.datasets.archive import Archive
from normlab.datasets.arrays import Pair, StoredArray, read_pairs
from normlab.datasets.format import SPLITS, SplitName
from normlab.datasets.labels import SPLIT_SPELLINGS, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.writer import Samples
from normlab.errors import Invalid

ROLES = {"x": "x", "images": "x", "y": "y", "labels": "y"}
EXPECTED = "Name the arrays x and y, or x_train and y_train with optional _val and _test pairs."


def read_npz(archive: Archive, options: DatasetOptions) -> Samples:
    arrays: dict[tuple[SplitName, str], StoredArray] = {}
    unused = []
    for entry in archive.names:
        name = PurePosixPath(entry).stem
        if not entry.endswith(".npy") or not (key := _split_and_role(name)):
            unused.append(name)
        elif key in arrays:
            raise Invalid.at("file", f"{arrays[key].name} and {name} mean the same. {EXPECTED}")
        else:
            arrays[key] = _open_array(archive, entry, name)

    pairs = {}
    for split in SPLITS:
        x, y = arrays.get((split, "x")), arrays.get((split, "y"))
        if x and y:
            pairs[split] = Pair(x, y)
        elif x or y or split == "train":
            found = some_of([PurePosixPath(entry).stem for entry in archive.names])
            raise Invalid.at("file", f"There is no pair of arrays for {split} among {found}. {EXPECTED}")
    samples = read_pairs(pairs, options)
    return samples.with_warning(f"These arrays were not used: {some_of(unused)}.") if unused else samples


def _split_and_role(name: str) -> tuple[SplitName, str] | None:
    """Takes x, X_train, train_x and train_images alike."""
    match sorted(re.split(r"[_-]", name.strip().lower()), key=lambda word: word not in ROLES):
        case [role] if role in ROLES:
            return "train", ROLES[role]
        case [role, split] if role in ROLES and split in SPLIT_SPELLINGS:
            return SPLIT_SPELLINGS[split], ROLES[role]
    return None


def _open_array(archive: Archive, entry: str, name: str) -> StoredArray:
    path = archive.extract(entry)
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
