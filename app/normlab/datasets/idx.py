"""IDX, the format of MNIST and its relatives: a file of images and one of labels for each split."""

import re
from pathlib import PurePosixPath

import numpy as np

from normlab.datasets.archive import Archive
from normlab.datasets.arrays import Pair, StoredArray, read_pairs
from normlab.datasets.format import SPLITS, SplitName
from normlab.datasets.labels import SPLIT_SPELLINGS, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.writer import Samples
from normlab.errors import Invalid

TYPE_CODES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAGICS = tuple(bytes([0, 0, code]) for code in TYPE_CODES)


def is_idx_name(name: str) -> bool:
    return re.search(r"[-._]idx\d?(-\w+)?( \(\d+\))?(\.gz)?$", name.lower()) is not None


def read_idx(archive: Archive, options: DatasetOptions) -> Samples:
    # torchvision keeps each file both packed and unpacked.
    names = {name.removesuffix(".gz"): name for name in archive.names if is_idx_name(name)}
    arrays = [_open_array(archive, name) for name in names.values()]
    pairs = {}
    for split in SPLITS:
        found = [array for array in arrays if _split_of(array.name) == split]
        match sorted(found, key=lambda array: len(array.shape)):
            case [y, x] if len(y.shape) == 1 < len(x.shape):
                pairs[split] = Pair(x, y)
            case [] if split != "train":
                pass
            case _:
                raise Invalid.at(
                    "file",
                    f"The {split} split needs one IDX file of images and one of labels, and has "
                    f"{some_of([array.name for array in found]) or 'none'}.",
                )
    return read_pairs(pairs, options)


def _split_of(name: str) -> SplitName:
    words = re.split(r"[-._]", name.lower())
    return next((SPLIT_SPELLINGS[word] for word in words if word in SPLIT_SPELLINGS), "train")


def _open_array(archive: Archive, entry: str) -> StoredArray:
    path = archive.extract(entry)
    with path.open("rb") as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:3] not in MAGICS:
            raise Invalid.at("file", f"{entry!r} does not begin as an IDX file does.")
        shape = tuple(int.from_bytes(file.read(4)) for _ in range(magic[3]))
        return StoredArray(
            PurePosixPath(entry).name, path, file.tell(), shape, np.dtype(TYPE_CODES[magic[2]])
        )
