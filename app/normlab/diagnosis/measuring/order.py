"""Whether the samples that training takes together are more alike than chance would make them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from normlab.diagnosis.measurements import Order
from normlab.diagnosis.measuring.passes import CHANNELS_FOR_A_MEDIAN

_FEWEST_BATCHES_OF_A_KIND = 2


class SampleMeans:
    """Each sample's channel means at the first norm, by its row."""

    def __init__(self, rows: Tensor, means: Tensor) -> None:
        self._rows, places = rows.sort()
        self._means = means[places]

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self._means[torch.searchsorted(self._rows, rows)]


def measure(means: SampleMeans, windows: Tensor, classes: Tensor | None) -> Order:
    order = Order(window=windows.shape[1], dispersion=dispersion(means[windows]))
    if classes is not None:
        is_class = classes.unsqueeze(-1) == classes.unique()[:CHANNELS_FOR_A_MEDIAN]
        order.class_dispersion = dispersion(is_class.float())
    return order


def dispersion(sample_means: Tensor) -> float:
    """The variance between the windows' means over what chance gives, for the median channel.

    `sample_means` has shape (windows, rows in each, channels). With nothing to compare, it is 1.
    """
    if min(sample_means.shape[:2]) < 2:
        return 1
    between = sample_means.mean(1).var(0)
    by_chance = sample_means.var(1).mean(0) / sample_means.shape[1]
    varies = between > 0
    ratios = between[varies] / by_chance[varies].clamp(min=1e-3 * between[varies])
    return float(ratios.median()) if len(ratios) else 1


def two_kinds(means: SampleMeans, batches: Sequence[Tensor]) -> list[Tensor]:
    """The rows of the batches on either side of the widest gap between their means, or nothing."""
    centres = torch.stack([means[rows].mean(0) for rows in batches])
    centres = ((centres - centres.mean(0)) / centres.std(0)).nan_to_num(0, 0, 0)
    main_direction = torch.linalg.svd(centres, full_matrices=False).Vh[0]
    places, ranked = (centres @ main_direction).sort()
    if len(batches) < 2 * _FEWEST_BATCHES_OF_A_KIND:
        return []
    cut = int(places.diff().argmax()) + 1
    sides = ranked[:cut], ranked[cut:]
    if min(map(len, sides)) < _FEWEST_BATCHES_OF_A_KIND:
        return []
    return [torch.cat([batches[index] for index in side.tolist()]) for side in sides]
