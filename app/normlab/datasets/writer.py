"""Streams what a reader understood into a prepared folder, a few megabytes at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import check_unpacked_size
from normlab.datasets.copies import equal_images, equal_rows, fingerprints
from normlab.datasets.degenerate import Inspection
from normlab.datasets.description import PREVIEW_FILE
from normlab.datasets.format import (
    GROUPS_FILE,
    MANIFEST_FILE,
    SPLITS,
    Column,
    ImageFormat,
    Kind,
    Manifest,
    Reading,
    Scaling,
    SplitSizes,
    Target,
    array_path,
    open_dataset,
    rounded_outward,
)
from normlab.datasets.integrity import content_hash
from normlab.datasets.labels import LEFT_OUT, TRAIN, VAL, Labels, class_warnings
from normlab.datasets.preview import make_preview
from normlab.datasets.splits import Ids, Splits, join, split_samples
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
    splits: Splits | None = None
    """If the reader needed them itself. Otherwise the samples are split once their copies are known."""
    copies: Ids | None = None
    """Copies that are not equal value for value, such as a photograph in two sizes."""
    decisions: Sequence[str] = ()
    warnings: Sequence[str] = ()

    @property
    def kind(self) -> Kind:
        return "image" if self.image else "table" if self.columns else "signal"

    def with_warnings(self, warnings: Sequence[str]) -> "Samples":
        return replace(self, warnings=[*self.warnings, *warnings])


def rows_in_a_chunk(sample_shape: Sequence[int]) -> int:
    return max(1, VALUES_IN_A_CHUNK // math.prod(sample_shape))


def write_dataset(
    samples: Samples, folder: Path, limits: Limits, seed: int = 0, task: str | None = None
) -> Manifest:
    labels = samples.labels
    check_unpacked_size(len(labels.y) * math.prod(samples.shape) * samples.dtype.itemsize, limits)
    folder.mkdir(parents=True, exist_ok=True)
    inspection = Inspection(samples.kind, samples.columns)
    if samples.splits:
        splits = samples.splits
        scaling = _write_samples(samples, splits, folder, inspection)
    else:
        spool = folder / "unsplit"
        splits = split_samples(labels, seed, join(_spool(samples, spool), samples.copies))
        scaling = _write_samples(
            replace(samples, chunks=_spooled(samples, spool)), splits, folder, inspection
        )
        spool.unlink()
    split = splits.of_sample
    for index, name in enumerate(SPLITS):
        np.save(array_path(folder, name, "y"), labels.y[split == index])
    group_count = None
    if splits.groups is not None:
        groups = np.concatenate([splits.groups[split == part] for part in (TRAIN, VAL)])
        np.save(folder / GROUPS_FILE, groups)
        group_count = len(np.unique(groups))
    manifest = Manifest(
        kind=samples.kind,
        has_padding=inspection.has_padding,
        shape=samples.shape,
        task=task or ("classification" if labels.classes else "regression"),
        classes=labels.classes,
        class_counts=_count_classes(labels.classes, labels.y[split != LEFT_OUT]) if labels.classes else {},
        target=None if labels.classes else _describe_target(labels.y[split == TRAIN].astype(np.float64)),
        splits=SplitSizes(**{name: int(np.sum(split == index)) for index, name in enumerate(SPLITS)}),
        split_by=splits.by,
        groups=group_count,
        label=samples.label,
        columns=list(samples.columns),
        image=samples.image,
        scaling=scaling,
        reading=samples.reading,
        content_hash=content_hash(folder, labels.classes, samples.columns),
        decisions=[*labels.decisions, *samples.decisions, *splits.decisions],
        warnings=[*samples.warnings, *class_warnings(labels, split), *inspection.warnings()],
    )
    return describe(folder, manifest)


def describe(folder: Path, manifest: Manifest) -> Manifest:
    """Completes a folder whose arrays are written."""
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
    (folder / PREVIEW_FILE).write_text(make_preview(open_dataset(folder)).model_dump_json(), encoding="utf-8")
    return manifest


def _count_classes(classes: list[str], y: NDArray[np.int64]) -> dict[str, int]:
    return dict(zip(classes, np.bincount(y, minlength=len(classes)).tolist(), strict=True))


def _describe_target(train: NDArray[np.float64]) -> Target:
    return Target(mean=train.mean(), std=train.std() or 1, min=train.min(), max=train.max())


def _spool(samples: Samples, path: Path) -> Ids | None:
    """Writes the samples down, so that they are decoded only once, and returns their copies."""
    hashes = []
    with path.open("wb") as file:
        for chunk in samples.chunks:
            file.write(chunk.tobytes())
            hashes.append(fingerprints(chunk))
    if samples.kind != "table":
        return equal_images(np.concatenate(hashes))
    if len(np.unique(np.concatenate(hashes))) == len(samples.labels.y):
        return None
    return equal_rows(len(samples.labels.y), lambda: _spooled_columns(samples, path))


def _spooled_columns(samples: Samples, path: Path) -> Iterator[NDArray[Any]]:
    width = 16 * rows_in_a_chunk([len(samples.labels.y)])
    for start in range(0, samples.shape[0], width):
        yield from np.concatenate(
            [chunk[:, start : start + width].copy() for chunk in _spooled(samples, path)]
        ).T


def _spooled(samples: Samples, path: Path) -> Iterator[NDArray[Any]]:
    values = rows_in_a_chunk(samples.shape) * math.prod(samples.shape)
    with path.open("rb") as file:
        while len(chunk := np.fromfile(file, samples.dtype, values)):
            yield chunk.reshape(-1, *samples.shape)


def _write_samples(samples: Samples, splits: Splits, folder: Path, inspection: Inspection) -> Scaling:
    moments = Moments(samples.shape[0])
    low = high = np.full(len(samples.columns), np.nan)
    written = 0
    with ExitStack() as stack:
        files = [stack.enter_context(array_path(folder, name, "x").open("wb")) for name in SPLITS]
        for index, file in enumerate(files):
            write_npy_header(file, (int(np.sum(splits.of_sample == index)), *samples.shape), samples.dtype)
        for chunk in samples.chunks:
            assert (chunk.shape[1:], chunk.dtype) == (samples.shape, samples.dtype)
            split = splits.of_sample[written : written + len(chunk)]
            for index, file in enumerate(files):
                file.write(chunk[split == index].tobytes())
            moments.add(chunk[split == TRAIN])
            if samples.columns:
                low, high = np.fmin(low, np.fmin.reduce(chunk)), np.fmax(high, np.fmax.reduce(chunk))
            inspection.add(chunk)
            written += len(chunk)
    assert written == len(samples.labels.y)
    scaling = moments.scaling([i for i, column in enumerate(samples.columns) if column.type == "category"])
    ranges = list(map(rounded_outward, np.nan_to_num(low).tolist(), np.nan_to_num(high).tolist()))
    return scaling.model_copy(
        update={"low": [low for low, _ in ranges], "high": [high for _, high in ranges]}
    )


def write_npy_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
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
