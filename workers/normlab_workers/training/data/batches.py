"""The batch of each step follows from the seed and the step alone, so there is no position to save."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from normlab.spec import Shape, Spec, Training, steps_per_epoch
from normlab_workers.training.data.resized_crops import crop_and_resize, draw_boxes
from normlab_workers.training.data.samples import DeviceSplit
from normlab_workers.training.ranks.group import Ranks

# Small batches are gathered several at a time, up to this many values.
GATHERED_VALUES = 65_536
# Of more windows than this, so many are drawn at a time, since an order of all would grow with the corpus.
MOST_ORDERED_WINDOWS = 65_536


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    samples: int
    """Over all ranks. The tensors hold one rank's part."""


@dataclass(frozen=True)
class Augmentation:
    """An epoch's random crops and flips, one for each place in its order, whatever the batches and ranks."""

    padding: int
    corners: Tensor | None
    flips: Tensor | None
    boxes: Tensor | None

    @classmethod
    def draw(
        cls, training: Training, shape: Shape, random: np.random.Generator, device: torch.device
    ) -> "Augmentation":
        """`shape` is that of the whole split."""
        samples, resized = shape[0], training.random_resized_crop
        crop, flip = training.random_crop, training.random_horizontal_flip
        padding = crop.padding if crop else 0
        corners = (
            torch.tensor(random.integers(2 * padding + 1, size=(2, samples)), device=device) if crop else None
        )
        flips = torch.tensor(random.random((samples, 1, 1, 1)) < flip.p, device=device) if flip else None
        boxes = torch.tensor(draw_boxes(resized, shape, random), device=device) if resized else None
        return cls(padding, corners, flips, boxes)

    def apply(self, images: Tensor, places: slice) -> Tensor:
        if self.boxes is not None:
            images = crop_and_resize(images, self.boxes[places])
        if self.corners is not None:
            images = _crop(images, self.padding, *self.corners[:, places])
        if self.flips is not None:
            images = torch.where(self.flips[places], images.flip(3), images)
        return images


def _crop(images: Tensor, padding: int, tops: Tensor, lefts: Tensor) -> Tensor:
    """Pads with 0 in the data's own units, as torchvision does."""
    samples, _, height, width = images.shape
    every_crop = functional.pad(images, [padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
    return every_crop[torch.arange(samples, device=images.device), :, tops, lefts]


@dataclass(frozen=True)
class _Epoch:
    number: int
    order: Tensor
    augmentation: Augmentation
    gathered: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """The next few batches, by their index."""


class Batches:
    def __init__(self, split: DeviceSplit, spec: Spec) -> None:
        self.split = split
        self._training = spec.training
        (self._seed,) = spec.seeds
        size = spec.training.batch_size
        drawn = math.ceil(MOST_ORDERED_WINDOWS / size) * size
        self._rows = min(len(split), drawn) if split.has_windows else len(split)
        self._steps_per_epoch = steps_per_epoch(spec.training, self._rows)
        self._samples_per_epoch = min(self._steps_per_epoch * size, self._rows)
        self._latest: _Epoch | None = None
        self._batches_at_once = max(
            GATHERED_VALUES // (spec.training.batch_size * math.prod(split.shape[1:])), 1
        )

    def at(self, step: int, ranks: Ranks) -> Batch:
        """Steps count from 1."""
        number, index = divmod(step - 1, self._steps_per_epoch)
        epoch = self._epoch(number)
        start = index * self._training.batch_size
        samples = min(self._training.batch_size, self._samples_per_epoch - start)
        own = ranks.shard(samples)
        places = slice(start + own.start, start + own.stop)
        inputs, targets = (
            self._gathered(epoch, index) if ranks.size == 1 else self.split.take(epoch.order[places])
        )
        return Batch(epoch.augmentation.apply(inputs, places), targets, samples)

    def whole_ahead(self, step: int) -> int:
        """How many whole batches `stretch` can give from this step on."""
        whole = self._samples_per_epoch // self._training.batch_size - (step - 1) % self._steps_per_epoch
        # Resizing need not round alike in a longer batch.
        return min(whole, 1 if self._training.random_resized_crop else self._batches_at_once)

    def stretch(self, step: int, count: int) -> Batch:
        """The batches of so many steps on a single rank, one after another."""
        number, index = divmod(step - 1, self._steps_per_epoch)
        epoch, size = self._epoch(number), self._training.batch_size
        places = slice(index * size, (index + count) * size)
        inputs, targets = self.split.take(epoch.order[places])
        return Batch(epoch.augmentation.apply(inputs, places), targets, count * size)

    def order_at(self, step: int) -> Tensor:
        """All rows, in the order of the epoch that this step belongs to."""
        return self._epoch((step - 1) // self._steps_per_epoch).order

    def samples_up_to(self, step: int) -> int:
        epochs, rest = divmod(step, self._steps_per_epoch)
        return epochs * self._samples_per_epoch + rest * self._training.batch_size

    def _gathered(self, epoch: _Epoch, index: int) -> tuple[Tensor, Tensor]:
        if index not in epoch.gathered:
            size = self._training.batch_size
            inputs, targets = self.split.take(
                epoch.order[index * size : (index + self._batches_at_once) * size]
            )
            epoch.gathered.clear()
            epoch.gathered.update(enumerate(zip(inputs.split(size), targets.split(size), strict=True), index))
        return epoch.gathered[index]

    def _epoch(self, number: int) -> _Epoch:
        if self._latest is None or self._latest.number != number:
            random, rows, every = np.random.default_rng([self._seed, number]), self._rows, len(self.split)
            if not self._training.shuffle:
                order = (number * rows + np.arange(rows)) % every
            else:
                order = random.permutation(rows) if rows == every else random.integers(every, size=rows)
            augmentation = Augmentation.draw(self._training, self.split.shape, random, self.split.device)
            self._latest = _Epoch(number, torch.from_numpy(order), augmentation)
        return self._latest
