"""Makes samples of x and y arrays on disk, whichever file format they came in."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.format import SPLITS, Column, ImageFormat, Reading, SplitName
from normlab.datasets.labels import (
    Labels,
    check_class_count,
    class_labels,
    target_labels,
)
from normlab.datasets.names import in_natural_order, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.task_choice import choose_task
from normlab.datasets.writer import Samples, rows_in_a_chunk
from normlab.errors import Invalid

MANY_CHANNELS = 32


@dataclass(frozen=True)
class StoredArray:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    def __post_init__(self) -> None:
        if not self.shape or min(self.shape) < 1 or not self.dtype.itemsize:
            raise Invalid.at("file", f"{self.name} has the shape {self.shape}, so it holds no rows.")
        expected = np.prod(self.shape, dtype=object) * self.dtype.itemsize
        if (found := self.path.stat().st_size - self.offset) != expected:
            raise Invalid.at(
                "file", f"{self.name} is damaged: its header promises {expected:,} bytes, not {found:,}."
            )

    def mapped(self) -> NDArray[Any]:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape, self.order)

    def chunks(self, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
        rows = rows_in_a_chunk(self.shape[1:])
        for start in range(0, self.shape[0], rows):
            # A mapping for each chunk, because its pages stay resident for as long as it lives.
            with np.errstate(over="ignore"):
                chunk = np.array(self.mapped()[start : start + rows], dtype)
            yield chunk


@dataclass(frozen=True)
class Pair:
    x: StoredArray
    y: StoredArray


@dataclass(frozen=True)
class Arrays:
    """Those of an upload, by their splits."""

    xs: dict[SplitName, StoredArray]
    ys: dict[SplitName, StoredArray]
    warnings: list[str]


def read_arrays(arrays: Arrays, options: DatasetOptions, unpaired: Callable[[SplitName], Invalid]) -> Samples:
    """Rows of numbers make a table, and anything with more axes makes images or signals."""
    pairs = {}
    for split in SPLITS:
        x, y = arrays.xs.get(split), arrays.ys.get(split)
        if x and y:
            pairs[split] = Pair(x, y)
        elif x or y or split == "train":
            raise unpaired(split)
    xs = [pair.x for pair in pairs.values()]
    for x in xs:
        _check_samples(x)
    labels = _read_labels(pairs, options)
    kind, decisions = _find_kind(xs, options)
    for x in xs:
        _check_shape(x, like=xs[0], may_be_longer=kind == "signal")
    labels = replace(labels, decisions=[*decisions, *labels.decisions])
    read = {"table": _as_table, "image": _as_images, "signal": _as_signals}[kind]
    return read(xs, labels, options).with_warnings(arrays.warnings)


def _find_kind(xs: list[StoredArray], options: DatasetOptions) -> tuple[str, list[str]]:
    """Also the decision in words. Three axes can be grey images or signals."""
    x = xs[0]
    kinds = {2: ("table", "signal"), 3: ("image", "signal"), 4: ("image",)}[len(x.shape)]
    if options.kind and options.kind not in kinds:
        raise Invalid.at("kind", f"{x.name} has the shape {x.shape}, so `kind` can be {' or '.join(kinds)}.")
    if options.kind or len(x.shape) != 3:
        return options.kind or kinds[0], []
    short, long = sorted(x.shape[1:])
    are_bytes = x.dtype in (np.uint8, np.bool)
    seen = f"The samples of {x.shape[1]}×{x.shape[2]} are"
    if (long >= 4 * short and short <= (3 if are_bytes else MANY_CHANNELS)) or _end_in_nan(xs):
        return "signal", [f"{seen} signals. For grey images, set `kind` to image."]
    if are_bytes or long <= 1.5 * short:
        return "image", [] if are_bytes else [f"{seen} grey images. For signals, set `kind` to signal."]
    raise Invalid.at(
        "kind",
        f"{x.name} has the shape {x.shape}, which could be N×H×W or N×C×L. Set `kind` to image or signal.",
    )


def _end_in_nan(xs: list[StoredArray]) -> bool:
    """As padded signals do, and no image."""
    chunks = (chunk for x in xs if x.dtype.kind == "f" for chunk in x.chunks(x.dtype))
    return any(np.isnan(chunk[:, -1, -1]).any() for chunk in chunks)


def _as_signals(xs: list[StoredArray], labels: Labels, options: DatasetOptions) -> Samples:
    """The splits may be padded to different lengths."""
    dtype, channels = np.dtype(np.float32), options.channels or _find_signal_channels(xs[0])
    axes = (0, 1, 2) if channels == "first" or len(xs[0].shape) == 2 else (0, 2, 1)

    def as_signals(chunk: NDArray[Any]) -> NDArray[Any]:
        return (chunk[:, None] if chunk.ndim == 2 else chunk).transpose(axes)

    shapes = [as_signals(x.mapped()).shape[1:] for x in xs]
    if len({count for count, _ in shapes}) > 1:
        raise Invalid.at("file", f"The splits differ in their channels: {[count for count, _ in shapes]}.")
    shape = max(shapes)

    def chunks() -> Iterator[NDArray[Any]]:
        for x, (_, length) in zip(xs, shapes, strict=True):
            start = 0
            for chunk in map(as_signals, _finite([x], dtype, allow_nan=True)):
                for row in np.flatnonzero(np.isnan(chunk).all(axis=(1, 2)))[:1]:
                    raise Invalid.at("file", f"{x.name}[{start + row}] has no values.")
                start += len(chunk)
                for part in np.array_split(chunk, min(len(chunk), shape[1] // length)):
                    yield np.pad(part, ((0, 0), (0, 0), (0, shape[1] - length)), constant_values=np.nan)

    decisions = (
        []
        if options.channels or axes[1] == 1
        else ["The last axis has the channels, unless `channels` is first."]
    )
    return Samples(labels, shape, dtype, chunks(), reading=Reading(channels=channels), decisions=decisions)


def _find_signal_channels(x: StoredArray) -> Literal["first", "last"]:
    if x.shape[1] <= x.shape[-1]:
        return "first"
    if 4 * x.shape[2] <= x.shape[1] and x.shape[2] <= MANY_CHANNELS:
        return "last"
    raise Invalid.at(
        "channels",
        f"{x.name} has the shape {x.shape}, which could be N×C×L or N×L×C. Set `channels` to first or last.",
    )


def _check_samples(x: StoredArray) -> None:
    if x.dtype.kind not in "buif":
        raise Invalid.at("file", f"{x.name} holds {x.dtype}, but samples must be real numbers.")
    if len(x.shape) not in (2, 3, 4):
        raise Invalid.at(
            "file", f"{x.name} has the shape {x.shape}. Use N×features, N×C×L, N×H×W, N×C×H×W or N×H×W×C."
        )


def _check_shape(x: StoredArray, like: StoredArray, may_be_longer: bool) -> None:
    if len(x.shape) != len(like.shape) or (x.shape[1:] != like.shape[1:] and not may_be_longer):
        raise Invalid.at(
            "file", f"A sample of {x.name} is {x.shape[1:]}, but one of {like.name} is {like.shape[1:]}."
        )


def _read_labels(pairs: Mapping[SplitName, Pair], options: DatasetOptions) -> Labels:
    ys = [label_of_each_row(pair.y, pair.x) for pair in pairs.values()]
    given = np.repeat([SPLITS.index(split) for split in pairs], [len(y) for y in ys]).astype(np.int8)
    return labels_of(np.concatenate(ys), given, options.task)


def labels_of(y: NDArray[Any], given: NDArray[np.int8], task: str | None) -> Labels:
    values, inverse = np.unique(y, return_inverse=True)
    decisions = list[str]()
    if task is None and y.dtype.kind != "U":
        task, decisions = choose_task(y) if y.dtype.kind == "i" else ("regression", [])
    if task == "regression":
        if y.dtype.kind == "U":
            raise Invalid.at(
                "task", f"Regression predicts a number, and the labels are {some_of(values.tolist(), 3)}."
            )
        return replace(target_labels(y.astype(np.float32), given), decisions=decisions)

    check_class_count(len(values), len(y), "file")
    names = [str(value) for value in values.tolist()]
    index = {name: position for position, name in enumerate(in_natural_order(names))}
    labels = class_labels(list(index), np.array([index[name] for name in names])[inverse], given)
    return replace(labels, decisions=decisions)


def label_of_each_row(labels: StoredArray, x: StoredArray) -> NDArray[Any]:
    """Text, or int64 if all are whole numbers, or else floats."""
    name, y = labels.name, labels.mapped()
    if len(y) != x.shape[0]:
        raise Invalid.at("file", f"{x.name} has {x.shape[0]:,} rows, but {name} has {len(y):,}.")
    if y.size == len(y):
        y = y.reshape(-1)
    elif y.ndim == 2 and y.dtype.kind in "buif" and ((y != 0).sum(1) == 1).all() and (y.max(1) == 1).all():
        return np.asarray(y.argmax(axis=1))
    else:
        raise Invalid.at(
            "file", f"{name} has the shape {y.shape}. Give one number, one class, or one-hot, for each row."
        )
    if y.dtype.kind in "SU":
        return np.strings.decode(y, "utf-8", "replace") if y.dtype.kind == "S" else np.array(y)
    if y.dtype.kind not in "buif" or not (np.abs(y.astype(np.float64)) <= np.finfo(np.float32).max).all():
        raise Invalid.at("file", f"{name} must hold text, or numbers within float32, with none missing.")
    return whole_if_possible(y)


def whole_if_possible(y: NDArray[Any]) -> NDArray[Any]:
    are_whole = ((np.abs(y.astype(np.float64)) < 2**53) & (y == np.floor(y))).all()
    return y.astype(np.int64) if are_whole else np.array(y)


def _as_table(xs: list[StoredArray], labels: Labels, _: DatasetOptions) -> Samples:
    dtype = np.dtype(np.float32)
    missing = sum(np.isnan(chunk).sum(axis=0) for x in xs for chunk in x.chunks(dtype))
    columns = [
        Column(name=f"column{position}", type="number", missing=count)
        for position, count in enumerate(np.asarray(missing).tolist(), start=1)
    ]
    chunks = _finite(xs, dtype, allow_nan=True)
    return Samples(labels, xs[0].shape[1:], dtype, chunks, columns=columns)


def _as_images(xs: list[StoredArray], labels: Labels, options: DatasetOptions) -> Samples:
    are_bytes = all(x.dtype in (np.uint8, np.bool) for x in xs)
    dtype = np.dtype(np.uint8 if are_bytes else np.float32)
    stored, reading = xs[0].shape[1:], Reading()
    if len(stored) == 2:
        stored, axes = (1, *stored), (0, 1, 2)
    else:
        reading = Reading(channels=options.channels or _find_channels(xs[0]))
        axes = (0, 1, 2) if reading.channels == "first" else (2, 0, 1)
    channels, height, width = (stored[axis] for axis in axes)
    chunks = (
        chunk.reshape(-1, *stored).transpose(0, *(axis + 1 for axis in axes))
        for chunk in _finite(xs, dtype, allow_nan=False)
    )
    modes: dict[int, Literal["L", "RGB"]] = {1: "L", 3: "RGB"}
    image = ImageFormat(size=(height, width), mode=modes.get(channels) if are_bytes else None, resize=None)
    return Samples(labels, (channels, height, width), dtype, chunks, image=image, reading=reading)


def _find_channels(x: StoredArray) -> Literal["first", "last"]:
    _, first, middle, last = x.shape
    if (first <= 4) != (last <= 4):
        return "first" if first <= 4 else "last"
    if (middle == last) != (middle == first):
        return "first" if middle == last else "last"
    raise Invalid.at(
        "channels",
        f"{x.name} has the shape {x.shape}, which could be N×C×H×W or N×H×W×C. "
        "Set `channels` to first or last.",
    )


def _finite(xs: list[StoredArray], dtype: np.dtype[Any], allow_nan: bool) -> Iterator[NDArray[Any]]:
    for x in xs:
        start = 0
        for chunk in x.chunks(dtype):
            bad = np.isinf(chunk) if allow_nan else ~np.isfinite(chunk)
            if bad.any():
                row = start + np.argwhere(bad)[0, 0]
                raise Invalid.at("file", f"{x.name}[{row}] holds a value that is no finite float32.")
            start += len(chunk)
            yield chunk
