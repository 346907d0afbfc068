"""Zalando Research's Fashion-MNIST, from a folder of its four IDX files."""

import gzip
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from normlab import Client

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
"""Where the package dataset-fashion-mnist puts them."""


def train_split(folder: Path) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images, as N×1×28×28, and their labels."""

    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read("train-images-idx3-ubyte.gz", header=16)
    return images.reshape(-1, 1, 28, 28), read("train-labels-idx1-ubyte.gz", header=8)


def zipped(folder: Path, scratch: Path) -> Path:
    with zipfile.ZipFile(path := scratch / "fashion-mnist.zip", "w") as archive:
        for file in folder.glob("*-ubyte.gz"):
            archive.write(file, file.name)
    return path


def upload(client: Client, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        client.add_dataset(zipped(folder, Path(scratch)), "fashion-mnist")


def upload_small(client: Client, folder: Path) -> None:
    """As fashion-mnist-small: 4,000 images to train on, and 1,000 each for val and test, all at 14×14."""
    images, labels = train_split(folder)
    halved = images[:6000].reshape(-1, 1, 14, 2, 14, 2).mean((3, 5)).round().astype(np.uint8)
    splits = {"train": slice(4000), "val": slice(4000, 5000), "test": slice(5000, 6000)}
    arrays = {
        f"{name}_{split}": each[rows]
        for name, each in (("x", halved), ("y", labels))
        for split, rows in splits.items()
    }
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(path := Path(scratch) / "small.npz", **arrays)
        client.add_dataset(path, "fashion-mnist-small")
