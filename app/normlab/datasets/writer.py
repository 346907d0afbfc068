"""Streams what a reader understood into a prepared folder, a few megabytes at a time."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import check_unpacked_size
from normlab.datasets.degenerate import Inspection
from normlab.datasets.description import PREVIEW_FILE
from normlab.datasets.format import (
    MANIFEST_FILE,
    SPLITS,
    Column,
    ImageFormat,
    Manifest,
    Reading,
    Scaling,
    SplitSizes,
    Target,
    array_path,
    open_dataset,
)
from normlab.datasets.integrity import content_hash
from normlab.datasets.labels import TRAIN, Labels, class_warnings
from normlab.datasets.preview import make_preview
from normlab.limits import Limits

VALUES_IN_A_CHUNK = 2**19


@dataclass(frozen=True)
class Samples:
    """A dataset as a reader hands it over: labels in memory, and samples still to be read."""

    labels: Labels
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: Iterable[NDArray[Any]]
    image: ImageFormat | None = None
    columns: Sequence[Column] = ()
    label: str | None = None
    reading: Reading = field(default_factory=Reading)
    warnings: Sequence[str] = ()

    def with_warnings(self, warnings: Sequence[str]) -> "Samples":
        return replace(self, warnings=[*self.warnings, *warnings])


def rows_in_a_chunk(sample_shape: Sequence[int]) -> int:
    return max(1, VALUES_IN_A_CHUNK // math.prod(sample_shape))


def write_dataset(samples: Samples, folder: Path, limits: Limits) -> Manifest:
    labels = samples.labels
    check_unpacked_size(len(labels.y) * math.prod(samples.shape) * samples.dtype.itemsize, limits)
    folder.mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(SPLITS):
        np.save(array_path(folder, name, "y"), labels.y[labels.split == index])
    inspection = Inspection(labels, samples.columns)
    scaling = _write_samples(samples, folder, inspection)
    manifest = Manifest(
        kind="table" if samples.image is None else "image",
        shape=samples.shape,
        task="classification" if labels.classes else "regression",
        classes=labels.classes,
        class_counts=_count_classes(labels) if labels.classes else {},
        target=None if labels.classes else _describe_target(labels),
        splits=SplitSizes(**dict(zip(SPLITS, np.bincount(labels.split).tolist(), strict=True))),
        label=samples.label,
        columns=list(samples.columns),
        image=samples.image,
        scaling=scaling,
        reading=samples.reading,
        content_hash=content_hash(folder, labels.classes, samples.columns),
        warnings=[*samples.warnings, *class_warnings(labels), *inspection.warnings()],
    )
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
    (folder / PREVIEW_FILE).write_text(make_preview(open_dataset(folder)).model_dump_json(), encoding="utf-8")
    return manifest


def _count_classes(labels: Labels) -> dict[str, int]:
    return dict(zip(labels.classes, np.bincount(labels.y).tolist(), strict=True))


def _describe_target(labels: Labels) -> Target:
    train = labels.y[labels.split == TRAIN].astype(np.float64)
    return Target(mean=train.mean(), std=train.std() or 1, min=train.min(), max=train.max())


def _write_samples(samples: Samples, folder: Path, inspection: Inspection) -> Scaling:
    moments = Moments(samples.shape[0])
    written = 0
    with ExitStack() as stack:
        files = [stack.enter_context(array_path(folder, name, "x").open("wb")) for name in SPLITS]
        for file, rows in zip(files, np.bincount(samples.labels.split).tolist(), strict=True):
            _write_header(file, (rows, *samples.shape), samples.dtype)
        for chunk in samples.chunks:
            assert (chunk.shape[1:], chunk.dtype) == (samples.shape, samples.dtype)
            split = samples.labels.split[written : written + len(chunk)]
            for index, file in enumerate(files):
                file.write(chunk[split == index].tobytes())
            moments.add(chunk[split == TRAIN])
            inspection.add(chunk)
            written += len(chunk)
    assert written == len(samples.labels.y)
    return moments.scaling([i for i, column in enumerate(samples.columns) if column.type == "category"])


def _write_header(file: BinaryIO, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})


class Moments:
    """The mean and variance along axis 1, merged chunk by chunk, with NaN left out."""

    def __init__(self, channels: int) -> None:
        self.count = np.zeros(channels)
        self.mean = np.zeros(channels)
        self.squared_deviations = np.zeros(channels)

    def add(self, chunk: NDArray[Any]) -> None:
        values = np.moveaxis(chunk, 1, 0).astype(np.float64, order="C").reshape(len(self.count), -1)
        present = ~np.isnan(values)
        count = present.sum(axis=1)
        mean = values.sum(axis=1, where=present) / np.maximum(count, 1)
        shift = mean - self.mean
        share = count / np.maximum(self.count + count, 1)
        self.squared_deviations += np.square(values - mean[:, None]).sum(axis=1, where=present)
        self.squared_deviations += shift**2 * self.count * share
        self.mean += shift * share
        self.count += count

    def scaling(self, unscaled: list[int]) -> Scaling:
        mean = self.mean.copy()
        std = np.sqrt(self.squared_deviations / np.maximum(self.count, 1))
        std[std < np.finfo(np.float32).tiny] = 1
        mean[unscaled], std[unscaled] = 0, 1
        return Scaling(mean=mean.tolist(), std=std.tolist())
