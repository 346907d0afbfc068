"""Deals samples into train, val and test, so that no score rewards remembering a sample or its group."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import SPLITS, SplitBy
from normlab.datasets.labels import LEFT_OUT, TEST, TRAIN, VAL, Labels
from normlab.errors import Invalid
from normlab.text import counted

HELD_OUT_SHARE = 0.15

Ids = NDArray[np.int64]
"""A number for each sample, counted from 0. Samples that belong together have the same."""


@dataclass(frozen=True)
class Splits:
    of_sample: NDArray[np.int8]
    """TRAIN, VAL, TEST or LEFT_OUT."""
    by: SplitBy
    groups: Ids | None
    """The samples that stay together, if any do."""
    decisions: list[str]


def split_samples(
    labels: Labels,
    seed: int,
    copies: Ids | None = None,
    groups: Ids | None = None,
    times: NDArray[np.float64] | None = None,
) -> Splits:
    """Each split that the upload does not give takes 15% of train: the latest samples, or else at random."""
    split, decisions = labels.split.copy(), list[str]()
    size = max(1, round(HELD_OUT_SHARE * np.count_nonzero(split == TRAIN)))
    by: SplitBy = "time" if times is not None else "group" if groups is not None else "random"
    if VAL in split and TEST in split:
        by = "given"
    if times is not None:
        _hold_out_latest(split, times, size)
    if copies is not None:
        decisions += _leave_out_overlap(split, copies)
    together = join(copies, groups)
    _hold_out_at_random(split, labels, together, seed)
    if copies is not None and not decisions:
        repeats = counted(len(copies) - len(np.unique(copies)), "sample")
        decisions.append(f"Samples that repeat another stay in its split. The data has {repeats} like that.")
    for index, name in enumerate(SPLITS):
        if index not in split:
            what = "groups" if by == "group" else "times" if by == "time" else "rows"
            raise Invalid.at(
                "file",
                f"The {len(split)} rows leave none for the {name} split. Add more {what} for each label.",
            )
    return Splits(split, by, together, decisions)


def as_ids(values: NDArray[Any]) -> Ids:
    """Numbered in the order in which they first appear."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def join(first: Ids | None, second: Ids | None) -> Ids | None:
    """Samples belong together if either says so."""
    if first is None or second is None:
        return second if first is None else first
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    nodes = first.max() + second.max() + 2
    links = coo_array((np.ones(len(first), np.bool), (first, second + first.max() + 1)), (nodes, nodes))
    return as_ids(connected_components(links, directed=False)[1][first])


def strata_of(y: NDArray[Any], groups: Ids) -> Ids:
    """For each group: its rarest class, or the tenth of the targets that its mean is in."""
    count = groups.max() + 1
    if y.dtype.kind == "f":
        rank = np.argsort(np.argsort(np.bincount(groups, y) / np.bincount(groups), kind="stable"))
        bands: Ids = rank * min(10, max(1, count // 10)) // count
        return bands
    rarest_last = np.argsort(-np.bincount(y)[y], kind="stable")
    strata = np.empty(count, np.int64)
    strata[groups[rarest_last]] = y[rarest_last]
    return strata


def _hold_out_latest(split: NDArray[np.int8], times: NDArray[np.float64], size: int) -> None:
    """Samples of one moment stay together, and those without a time stay in train."""
    for held_out in (TEST, VAL):
        pool = (split == TRAIN) & ~np.isnan(times)
        if held_out not in split and pool.any():
            moments, counts = np.unique(times[pool], return_counts=True)
            from_there_on = np.cumsum(counts[::-1])[::-1]
            split[pool & (times >= moments[np.abs(from_there_on - size).argmin()])] = held_out


def _leave_out_overlap(split: NDArray[np.int8], copies: Ids) -> list[str]:
    """Test keeps what it shares only with val, so that it stays as close as it can to what was given."""
    decisions = []
    for held_out, other in ((TEST, TRAIN), (VAL, TRAIN), (VAL, TEST)):
        members = split == held_out
        overlap = members & np.isin(copies, copies[split == other])
        if overlap.any():
            split[overlap] = LEFT_OUT
            decisions.append(
                f"{overlap.sum():,} of the {members.sum():,} samples of {SPLITS[held_out]} are also in "
                f"{SPLITS[other]}. They were left out of {SPLITS[held_out]}, and scores are without them."
                + (" It was then taken from train." if held_out not in split else "")
            )
    return decisions


def _hold_out_at_random(split: NDArray[np.int8], labels: Labels, groups: Ids | None, seed: int) -> None:
    """Whole groups, in proportion from every class or every tenth of the targets."""
    groups = np.arange(len(split)) if groups is None else groups
    strata = strata_of(labels.y, groups)
    sizes = np.bincount(groups[split == TRAIN], minlength=len(strata))
    size = max(1, round(HELD_OUT_SHARE * np.count_nonzero(sizes)))
    fits = sizes <= max(2 * HELD_OUT_SHARE * sizes.sum(), np.median(sizes[sizes > 0]) if sizes.any() else 0)
    # NumPy promises that the legacy generator's stream never changes, and so neither does a split.
    random = np.random.RandomState(seed)
    for held_out in (TEST, VAL):
        if held_out not in split:
            pool = np.unique(groups[(split == TRAIN) & fits[groups]])
            chosen = pool[_stratified_sample(strata[pool], size, random)]
            split[(split == TRAIN) & np.isin(groups, chosen)] = held_out


def _stratified_sample(y: Ids, size: int, random: np.random.RandomState) -> NDArray[np.intp]:
    """Up to `size` rows, never the last one of a class. scikit-learn's splitter refuses rare classes."""
    if not len(y):
        return np.empty(0, np.intp)
    counts = np.bincount(y)
    exact = counts * size / len(y)
    quotas = exact.astype(np.int64)
    by_remainder = np.argsort(quotas - exact, kind="stable")
    with_rows_to_spare = by_remainder[(counts - quotas)[by_remainder] > 1]
    quotas[with_rows_to_spare[: size - quotas.sum()]] += 1
    quotas = np.minimum(quotas, counts - 1)

    shuffled = random.permutation(len(y))
    by_class = shuffled[np.argsort(y[shuffled], kind="stable")]
    place_in_class = np.arange(len(y)) - (np.cumsum(counts) - counts)[y[by_class]]
    return by_class[place_in_class < quotas[y[by_class]]]
