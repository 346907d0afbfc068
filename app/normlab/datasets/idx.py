"""IDX, the format of MNIST and its relatives: a file of images and one of labels for each split."""

import re
from pathlib import Path, PurePosixPath

import numpy as np

from normlab.datasets.archive import Files
from normlab.datasets.arrays import Arrays, StoredArray, read_arrays
from normlab.datasets.format import SplitName
from normlab.datasets.names import left_out, some_of, split_named_by
from normlab.datasets.options import DatasetOptions
from normlab.datasets.writer import Samples
from normlab.errors import Invalid

TYPE_CODES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAGICS = tuple(bytes([0, 0, code]) for code in TYPE_CODES)


def is_idx_name(name: str) -> bool:
    return re.search(r"[-._]idx\d?(-\w+)?( \(\d+\))?(\.gz)?$", name.lower()) is not None


def read_idx(files: Files, options: DatasetOptions) -> Samples:
    arrays = find_arrays(files)

    def unpaired(split: SplitName) -> Invalid:
        return _unpaired(split, [each[split] for each in (arrays.xs, arrays.ys) if split in each])

    return read_arrays(arrays, options, unpaired)


def find_arrays(files: Files) -> Arrays:
    # torchvision keeps each file both packed and unpacked.
    names = {name.removesuffix(".gz"): name for name in files.names if is_idx_name(name)}
    found = Arrays({}, {}, left_out("files", [name for name in files.names if not is_idx_name(name)]))
    for name in names.values():
        array = open_array(files.path(name), PurePosixPath(name).name)
        split, by_split = (
            split_named_by(array.name) or "train",
            found.ys if len(array.shape) == 1 else found.xs,
        )
        if split in by_split:
            raise _unpaired(split, [by_split[split], array])
        by_split[split] = array
    return found


def _unpaired(split: str, arrays: list[StoredArray]) -> Invalid:
    found = some_of([array.name for array in arrays]) or "none"
    return Invalid.at(
        "file", f"The {split} split needs one IDX file of images and one of labels, and has {found}."
    )


def open_array(path: Path, name: str) -> StoredArray:
    with path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] not in MAGICS:
            raise Invalid.at("file", f"{name!r} does not begin as an IDX file does.")
        shape = tuple(int.from_bytes(file.read(4)) for _ in range(magic[3]))
        return StoredArray(name, path, file.tell(), shape, np.dtype(TYPE_CODES[magic[2]]))
