"""The built-in dataset: scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak)."""

from pathlib import Path

import numpy as np

from normlab.datasets.format import ImageFormat, Manifest
from normlab.datasets.labels import split_labels
from normlab.datasets.writer import Samples, write_dataset
from normlab.limits import Limits


def prepare_digits(folder: Path) -> Manifest:
    from sklearn.datasets import load_digits  # Takes a second, and only the first start needs it.

    digits = load_digits()
    images = digits.images.astype(np.uint8)[:, None]
    samples = Samples(
        labels=split_labels([str(digit) for digit in digits.target_names], digits.target, None, seed=0),
        shape=images.shape[1:],
        dtype=images.dtype,
        chunks=[images],
        image=ImageFormat(size=(8, 8), mode="L", resize=None),
    )
    return write_dataset(samples, folder, Limits())
