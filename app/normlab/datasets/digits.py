"""The built-in dataset: the test set of Optical Recognition of Handwritten Digits, as scikit-learn ships it.

By E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
"""

from pathlib import Path

import numpy as np

from normlab.datasets.format import ImageFormat, Manifest
from normlab.datasets.labels import class_labels
from normlab.datasets.writer import Samples, write_dataset
from normlab.limits import Limits


def prepare_digits(folder: Path) -> Manifest:
    rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.uint8, delimiter=",")
    images, digits = rows[:, :-1].reshape(-1, 1, 8, 8), rows[:, -1].astype(np.int64)
    samples = Samples(
        labels=class_labels([str(digit) for digit in range(10)], digits, None),
        shape=images.shape[1:],
        dtype=images.dtype,
        chunks=[images],
        image=ImageFormat(size=(8, 8), mode="L", resize=None),
    )
    return write_dataset(samples, folder, Limits())
