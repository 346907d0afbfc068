"""Finds the samples that are copies of each other, and tells them from samples that are alike by chance."""

import hashlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.splits import Ids, as_ids

# Equal rows are copies if a table of this size would hold such a pair less often than this by chance.
CHANCE = 0.01
FEWEST_ORIGINALS = 10
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def equal_rows(rows: int, columns: Callable[[], Iterable[NDArray[Any]]]) -> Ids | None:
    """Takes a table one column at a time. Two third-class men of 30 are equal rows, but no copies."""
    hashes: NDArray[Any] = np.zeros(rows, np.uint64)
    for values in columns():
        mixed = (hashes + np.unique(values, return_inverse=True)[1].astype(np.uint64) + 1) * _MULTIPLIER
        hashes = mixed ^ (mixed >> 32)
    ids = as_ids(hashes)
    if ids.max() + 1 == rows:
        return None
    sizes, log_chance = np.bincount(ids)[ids], np.full(rows, math.log(rows))
    for values in columns():
        _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
        log_chance += np.log((counts[inverse] - sizes + 0.5) / rows)  # How common it is among other rows.
    return _copies(ids, log_chance < math.log(CHANCE))


def fingerprints(chunk: NDArray[Any]) -> NDArray[np.uint64]:
    digests = (hashlib.blake2b(sample.tobytes(), digest_size=8).digest() for sample in chunk)
    return np.frombuffer(b"".join(digests), np.uint64)


def equal_images(hashes: NDArray[np.uint64]) -> Ids | None:
    return _copies(as_ids(hashes), np.ones(len(hashes), np.bool))


def _copies(ids: Ids, is_unlikely: NDArray[np.bool]) -> Ids | None:
    """None if there are none. What makes up much of the data, such as a blank image, is its nature."""
    sizes = np.bincount(ids)[ids]
    is_copied = is_unlikely & (sizes > 1) & (sizes <= max(10, len(ids) // 20))
    if ids.max() + 1 < FEWEST_ORIGINALS or not is_copied.any():
        return None
    return as_ids(np.where(is_copied, ids, -1 - np.arange(len(ids))))
