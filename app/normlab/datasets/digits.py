"""The built-in dataset: scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak)."""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np

from normlab.datasets.format import ImageFormat, Manifest
from normlab.datasets.labels import class_labels
from normlab.datasets.writer import Samples, write_dataset
from normlab.limits import Limits

# What `load_digits` reads. Importing scikit-learn to call it would double the time of a first start.
_FILE = "sklearn/datasets/data/digits.csv.gz"


def prepare_digits(folder: Path) -> Manifest:
    rows = np.loadtxt(str(distribution("scikit-learn").locate_file(_FILE)), np.uint8, delimiter=",")
    images, digits = rows[:, :-1].reshape(-1, 1, 8, 8), rows[:, -1].astype(np.int64)
    samples = Samples(
        labels=class_labels([str(digit) for digit in range(10)], digits, None),
        shape=images.shape[1:],
        dtype=images.dtype,
        chunks=[images],
        image=ImageFormat(size=(8, 8), mode="L", resize=None),
    )
    return write_dataset(samples, folder, Limits())
