"""Cross-validation: train and val are dealt anew, and test stays as it is."""

from dataclasses import replace

import numpy as np

from normlab.datasets.format import PreparedDataset, Split
from normlab.datasets.splits import as_ids, strata_of


def fold_of(dataset: PreparedDataset, index: int, count: int) -> PreparedDataset:
    """The dataset whose val is fold `index` of `count`. Groups stay whole, and classes are spread evenly."""
    x, y = (np.concatenate([getattr(dataset.train, name), getattr(dataset.val, name)]) for name in "xy")
    groups = np.arange(len(y)) if dataset.groups is None else as_ids(dataset.groups)
    strata = strata_of(y, groups)
    if len(strata) < count:
        raise ValueError(f"{count} folds need as many groups of rows, and the dataset has {len(strata)}.")
    order = np.lexsort((np.random.RandomState(0).permutation(len(strata)), strata))
    validates = (np.argsort(order) % count == index)[groups]
    train, val = Split(x[~validates], y[~validates]), Split(x[validates], y[validates])
    sizes = dataset.manifest.splits.model_copy(update={"train": len(train), "val": len(val)})
    manifest = dataset.manifest.model_copy(update={"splits": sizes})
    return replace(dataset, manifest=manifest, train=train, val=val, groups=None)
