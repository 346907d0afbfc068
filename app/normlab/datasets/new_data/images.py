"""New image files, or PIL images, for a model of images."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import TypeAdapter, ValidationError

from normlab.datasets.archive import Files, Scratch
from normlab.datasets.degenerate import flat_images
from normlab.datasets.format import ImageFormat, Manifest
from normlab.datasets.images.depth import depth_of
from normlab.datasets.images.folders import place_by_folder
from normlab.datasets.images.listing import collect_entries, find_listings
from normlab.datasets.images.pixels import is_image_name, open_image, to_pixels
from normlab.datasets.names import in_natural_order, left_out, loosely
from normlab.datasets.new_data.encoded import Chunk, Encoded, Report
from normlab.datasets.new_data.in_memory import ImageSource
from normlab.datasets.new_data.rows import RowEncoder
from normlab.datasets.new_data.tables import FILE_COLUMN, as_uploaded, stored_reading
from normlab.datasets.options import ReadingOptions
from normlab.datasets.packing import ORDER_FILE
from normlab.datasets.tables.cells import Cell, Lookup, Missing
from normlab.datasets.writer import rows_in_a_chunk
from normlab.errors import Invalid

Source = str | Image.Image
"""The name of one of the files, or an image in memory."""


def from_files(manifest: Manifest, files: Files, options: ReadingOptions) -> Encoded:
    """Every image, with the label that a table or its folder gives it."""
    names = in_natural_order(filter(is_image_name, files.names))
    report = Report()
    labels, tables = _labels_by_table(manifest, files, names, options, report.warnings)
    others = [name for name in files.names if not is_image_name(name) and name not in tables]
    report.warnings += left_out("files, which are not images of a known type,", others)
    labels = labels or _labels_by_folder(manifest, names)
    return _encode(
        manifest, files, names, names, [labels.get(name, "") for name in names] if labels else None, report
    )


def from_list(
    manifest: Manifest, images: Sequence[ImageSource], names: list[str], scratch: Scratch
) -> Encoded:
    """Paths and PIL images, whose names may repeat."""
    paths: dict[str, Path] = {}
    sources: list[Source] = []
    for position, (name, image) in enumerate(zip(names, images, strict=True), start=1):
        if isinstance(image, Image.Image):
            sources.append(image)
        else:
            sources.append(key := f"{name} (image {position})" if name in paths else name)
            paths[key] = Path(image)
    return _encode(manifest, Files(paths, scratch), names, sources, None, Report())


def from_ordered_zip(manifest: Manifest, files: Files) -> Encoded:
    """A list of images that has travelled as `zip_in_order` packs it."""
    refusal = Invalid.at("file", f"{ORDER_FILE} must list a name for each of the zip's files 0, 1, 2…")
    try:
        names = TypeAdapter(list[str]).validate_json(files.path(ORDER_FILE).read_bytes())
    except ValidationError:
        raise refusal from None
    members = [str(position) for position in range(len(names))]
    if not names or not set(members) <= set(files.names):
        raise refusal
    return from_list(manifest, [files.path(member) for member in members], names, files.scratch)


def _labels_by_table(
    manifest: Manifest, files: Files, names: list[str], options: ReadingOptions, warnings: list[str]
) -> tuple[dict[str, Cell], list[str]]:
    """Also the names of the tables that gave them."""
    labelled = []
    for listing in find_listings(files, names, as_uploaded(options, manifest.reading), manifest.label, []):
        named = (name for name in listing.other_columns if loosely(name) == loosely(manifest.label or ""))
        if column := next(named, listing.evident_label):
            labelled.append((listing, column))
    entries = collect_entries(labelled, warnings)
    reading = stored_reading(manifest, options)
    cells = [entry.label for entry in entries.values()]
    cells = Missing(reading.missing).emptied(cells, verbatim=manifest.label in reading.verbatim)
    labels = {name: cell for name, cell in zip(entries, cells, strict=True) if cell != ""}
    return labels, [listing.name for listing, _ in labelled]


def _labels_by_folder(manifest: Manifest, names: list[str]) -> dict[str, Cell]:
    """Folders are labels only if they are laid out as classes, and at least one names a class."""
    classes = Lookup(manifest.classes)
    for level in (None, 1, 2, 3):  # The upload's `label` may have chosen one.
        with suppress(Invalid):
            labels = {name: place.label for name, place in place_by_folder(names, level, []).items()}
            if any(classes.find(label) is not None for label in set(labels.values())):
                return {**labels}
    return {}


def _encode(
    manifest: Manifest,
    files: Files,
    names: list[str],
    sources: Sequence[Source],
    labels: list[Cell] | None,
    report: Report,
) -> Encoded:
    target = _format_for_files(manifest, report.warnings)
    encoder = RowEncoder(manifest, manifest.reading, report)
    troubles: Counter[str] = Counter()

    def pixels(source: Source, name: str) -> NDArray[Any]:
        with nullcontext(source) if isinstance(source, Image.Image) else open_image(files, source) as image:
            troubles.update(_troubles(image, target))
            return to_pixels(image, target, name)

    def chunks() -> Iterator[Chunk]:
        size = rows_in_a_chunk(manifest.shape)
        for start in range(0, len(names), size):
            rows = slice(start, start + size)
            x = np.stack(list(map(pixels, sources[rows], names[rows])))
            troubles["are constant: one colour all over"] += int(flat_images(x).sum())
            place_of: Callable[[int], str] = names[rows].__getitem__
            yield Chunk(
                x, {FILE_COLUMN: names[rows]}, encoder.labels(labels[rows], place_of) if labels else None
            )
        report.warnings += [
            f"{count:,} of {len(names):,} images {what}." for what, count in (+troubles).items()
        ]

    return Encoded(len(names), [FILE_COLUMN], labels is not None, chunks(), report)


def _format_for_files(manifest: Manifest, warnings: list[str]) -> ImageFormat:
    assert manifest.image
    if manifest.image.mode is None:
        shape = "×".join(map(str, manifest.shape))
        raise Invalid.at(
            "file", f"The model was trained on arrays that no image file matches. Give an array of N×{shape}."
        )
    if manifest.image.resize is None:
        warnings.append(
            "The model was trained on arrays, so image files are resized and taken to run from 0 to 255. "
            f"Check that the arrays did too: their mean was {np.mean(manifest.scaling.mean):.3g}."
        )
        return manifest.image.model_copy(update={"background": 255})
    return manifest.image


def _troubles(image: Image.Image, target: ImageFormat) -> Iterator[str]:
    depth = depth_of(image)
    if {depth, target.depth} == {8, 16}:
        yield f"have {depth} bits, and were scaled to the {target.depth} bits that the model was trained on"
    if target.background is None and image.has_transparency_data:
        yield "have transparency, which is disregarded, as it was in the model's dataset"
