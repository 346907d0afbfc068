"""Reads the image files of an upload, with labels from their folders or from a table."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normlab.datasets.archive import Files
from normlab.datasets.format import ImageFormat, Reading
from normlab.datasets.images.common_format import choose_format
from normlab.datasets.images.folders import LAYOUT, UnclearLevel, in_one_spelling, place_by_folder
from normlab.datasets.images.listing import Listing, collect_entries, find_listings
from normlab.datasets.images.near_copies import find_copies
from normlab.datasets.images.pixels import dtype_of, is_image_name, read_pixels
from normlab.datasets.labels import Labels, class_labels
from normlab.datasets.names import in_natural_order, left_out, loosely, some_of
from normlab.datasets.options import DatasetOptions
from normlab.datasets.tables.label_column import keep_labelled, read_labels
from normlab.datasets.tables.number_formats import survey_columns
from normlab.datasets.tables.reader import find_decimal_mark, first_reading, named, naming
from normlab.datasets.tables.selection import find_column, with_missing_emptied
from normlab.datasets.tables.table import Batch, Table
from normlab.datasets.writer import Samples, rows_in_a_chunk
from normlab.errors import Invalid

IMAGE_COLUMN = ""  # No table's column has this name.


class NoLabels(Invalid):
    """Nothing labels the images, so they may only illustrate a table."""


@dataclass(frozen=True)
class LabelledImages:
    names: list[str]
    labels: Labels
    tables: list[str] = field(default_factory=list)
    label: str | None = None
    reading: Reading = field(default_factory=Reading)
    decisions: list[str] = field(default_factory=list)


def read_images(files: Files, options: DatasetOptions) -> Samples:
    images = in_natural_order(filter(is_image_name, files.names))
    warnings: list[str] = []
    found = _label(files, images, options, warnings)
    used = {*found.names, *found.tables}
    warnings += left_out("images, which have no label,", [name for name in images if name not in used])
    others = [name for name in files.names if name not in used and not is_image_name(name)]
    warnings += left_out("files, which are not images of a known type,", others)

    image, size_decisions = choose_format(files, found.names, options, warnings)
    shape = (3 if image.mode == "RGB" else 1, *image.size)
    return Samples(
        labels=found.labels,
        shape=shape,
        dtype=dtype_of(image),
        chunks=_decode(files, found.names, image, shape),
        image=image,
        label=found.label,
        reading=found.reading,
        copies=find_copies(files, found.names, image),
        decisions=[*found.decisions, *size_decisions],
        warnings=warnings,
    )


def _label(files: Files, images: list[str], options: DatasetOptions, warnings: list[str]) -> LabelledImages:
    faults: list[str] = []
    listings = [
        each for each in find_listings(files, images, options, options.label, faults) if each.other_columns
    ]
    listings.sort(key=lambda listing: (listing.split != "train", listing.evident_label is None))
    if listings and (label := _label_column(listings, options)):
        return _label_by_table(listings, label, images, files, options, warnings)

    question = ""
    if listings:
        columns = some_of(listings[0].other_columns, 30)
        question = f"To take the labels from {listings[0].name!r}, set `label` to one of {columns}."
    try:
        found = _label_by_folder(images, options, warnings)
    except Invalid as error:
        if question:
            raise Invalid.at("label", question) from None
        if isinstance(error, UnclearLevel):
            raise
        raise NoLabels.at("file", " ".join([error.faults[0].message, *faults[:1]])) from None
    if question:
        warnings.append(f"The folders were taken as the classes. {question}")
    return found


def _label_column(listings: list[Listing], options: DatasetOptions) -> str | None:
    if not options.label:
        return listings[0].evident_label
    having = [each for each in listings if loosely(options.label) in map(loosely, each.raw.names)]
    listing = (having or listings)[0]
    with naming(listing.name):
        return listing.raw.names[find_column(listing.raw.names, options.label, "label")]


def _label_by_folder(images: list[str], options: DatasetOptions, warnings: list[str]) -> LabelledImages:
    if options.task == "regression":
        raise Invalid.at("task", "For regression, add a table with each image's file name and its number.")
    level = int(options.label) if options.label in ("1", "2", "3", "4") else None
    decisions: list[str] = []
    places = in_one_spelling(place_by_folder(images, level, decisions), warnings)
    index = {
        label: at for at, label in enumerate(in_natural_order({place.label for place in places.values()}))
    }
    if len(index) < 2:
        raise Invalid.at("file", f"All the images are in the one class {some_of(list(index))}. {LAYOUT}")
    y = np.array([index[place.label] for place in places.values()], np.int64)
    given = np.array([place.split for place in places.values()], np.int8)
    return LabelledImages(list(places), class_labels(list(index), y, given), decisions=decisions)


def _label_by_table(
    listings: list[Listing],
    label: str,
    images: list[str],
    files: Files,
    options: DatasetOptions,
    warnings: list[str],
) -> LabelledImages:
    labelled = []
    for listing in listings:
        column = next((name for name in listing.other_columns if loosely(name) == loosely(label)), None)
        if column and any(cell != "" for cell in listing.table.cells(column)):
            labelled.append((listing, column))
            unused = [name for name in listing.other_columns if name not in (column, listing.split_column)]
            warnings += named(listing.name, [*listing.raw.warnings, *left_out("columns", unused)])
        else:
            warnings.append(f"{listing.name!r} has no labels in {label!r}, and was left out.")
    entries = collect_entries(labelled, warnings)

    def batches() -> Iterator[Batch]:
        listed = [image for image in images if image in entries]
        for place_format, group in groupby(listed, lambda image: entries[image].place_format):
            names = list(group)
            labels, splits, lines, _ = map(list, zip(*(entries[name] for name in names), strict=True))
            yield Batch({IMAGE_COLUMN: names, label: labels}, lines, splits, place_format)

    raw = listings[0].raw
    verbatim = [label] if any(loosely(name) == loosely(label) for name in options.categorical) else []
    reading = first_reading(raw, options, verbatim)
    table = keep_labelled(
        Table(files.scratch, with_missing_emptied(batches(), [label], reading)), label, warnings
    )
    survey = survey_columns(table, [label])[label]
    reading = reading.model_copy(update={"decimal": find_decimal_mark(table, [], survey, raw, options)})
    found = read_labels(table, survey, reading, options, label in raw.declared_text, warnings)
    names = [str(name) for name in found.table.cells(IMAGE_COLUMN)]
    return LabelledImages(names, found.labels, [listing.name for listing in listings], label, found.reading)


def _decode(
    files: Files, names: list[str], target: ImageFormat, shape: tuple[int, ...]
) -> Iterator[NDArray[Any]]:
    rows = rows_in_a_chunk(shape)
    for start in range(0, len(names), rows):
        yield np.stack([read_pixels(files, name, target) for name in names[start : start + rows]])
