"""Image files in one folder for each class, optionally under train, val and test."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from normlab.datasets.archive import Archive
from normlab.datasets.format import SPLITS, ImageFormat
from normlab.datasets.labels import SPLIT_SPELLINGS, Labels, in_natural_order, some_of, split_labels
from normlab.datasets.options import DatasetOptions
from normlab.datasets.writer import Samples, rows_in_a_chunk
from normlab.errors import Invalid

# Pillow knows many more formats, and hands some of them to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SUFFIXES = tuple(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS)
GREY_MODES = {"1", "L", "LA", "I;16", "I;16B", "I;16L"}
LARGEST_SIDE_KEPT = 256
LARGEST_SIDE_CHOSEN = 64
LAYOUT = "Put the images in one folder for each class, optionally under train, val and test."


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read_images(archive: Archive, options: DatasetOptions) -> Samples:
    images = in_natural_order(filter(is_image_name, archive.names))
    names, labels, warnings = _label_by_folder(images, options.seed)
    if others := [name for name in archive.names if not is_image_name(name)]:
        warnings.append(f"These files are not images of a known type, and were left out: {some_of(others)}.")

    sizes, mode = _survey(archive, names)
    height, width = _choose_size(sizes, options.image_size)
    if resized := sizes.total() - sizes[height, width]:
        warnings.append(
            f"{resized:,} of {len(names):,} images were resized to {height}×{width}. "
            "`image_size` sets another size."
        )
    image = ImageFormat(size=(height, width), mode=mode, resize="bilinear")
    shape = (len(mode), height, width)
    chunks = _decode(archive, names, image, shape)
    return Samples(labels, shape, np.dtype(np.uint8), chunks, image=image, warnings=warnings)


def _label_by_folder(images: list[str], seed: int) -> tuple[list[str], Labels, list[str]]:
    places = _find_places({name.rpartition("/")[0] for name in images})
    names = [name for name in images if name.rpartition("/")[0] in places]
    if not names:
        raise Invalid.at("file", f"The images are not in folders that name their classes. {LAYOUT}")
    classes = in_natural_order({class_name for _, class_name in places.values()})
    index = {class_name: position for position, class_name in enumerate(classes)}
    rows = [places[name.rpartition("/")[0]] for name in names]
    y = np.array([index[class_name] for _, class_name in rows], np.int64)
    labels = split_labels(classes, y, np.array([split for split, _ in rows], np.int8), seed)
    loose = [name for name in images if name.rpartition("/")[0] not in places]
    warning = f"These images are in no class's folder, and were left out: {some_of(loose)}."
    return names, labels, [warning] if loose else []


def _find_places(folders: set[str]) -> dict[str, tuple[int, str]]:
    """The split and the class of each folder that lies in a class's folder."""
    paths = {folder: [part.strip() for part in folder.split("/")] for folder in folders if folder}
    while len({path[0] for path in paths.values()}) == 1 and any(path[1:] for path in paths.values()):
        paths = {folder: path[1:] for folder, path in paths.items() if path[1:]}

    # A class may be called "train" too, but only a split holds several folders.
    subfolders = Counter(outer for outer, _ in {tuple(path[:2]) for path in paths.values() if path[1:]})
    splits = {name for name, count in subfolders.items() if count > 1 and _split_of(name) is not None}
    if not splits:
        _check_classes_are_not_groups(list(paths.values()))
        return {folder: (0, path[0]) for folder, path in paths.items()}
    if strays := sorted({path[0] for path in paths.values() if _split_of(path[0]) is None}):
        raise Invalid.at("file", f"{some_of(strays)} beside {some_of(sorted(splits))} is no split. {LAYOUT}")
    return {folder: (_split_of(path[0]) or 0, path[1]) for folder, path in paths.items() if path[1:]}


def _split_of(folder: str) -> int | None:
    """Takes Train, validation and seg_test alike."""
    words = folder.lower().replace("-", " ").replace("_", " ").split()
    return next((SPLITS.index(SPLIT_SPELLINGS[word]) for word in words if word in SPLIT_SPELLINGS), None)


def _check_classes_are_not_groups(paths: list[list[str]]) -> None:
    """In 2023/cat, 2023/dog, 2024/cat and 2024/dog, either level could be the classes."""
    inner = Counter(name for _, name in {tuple(path[:2]) for path in paths if path[1:]})
    if len(repeated := sorted(name for name, count in inner.items() if count > 1)) > 1:
        raise Invalid.at("file", f"The folders {some_of(repeated)} recur inside other folders. {LAYOUT}")
    if all(path[0].lower() in SPLIT_SPELLINGS for path in paths):
        raise Invalid.at("file", f"The images are not in folders that name their classes. {LAYOUT}")


@contextmanager
def _opened(archive: Archive, name: str) -> Iterator[Image.Image]:
    try:
        with archive.open(name) as stream, Image.open(stream, formats=FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise Invalid.at("file", f"{name!r} is not an image, or is damaged. Remove or replace it.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Invalid.at("file", f"{name!r} cannot be read ({error}). Remove or replace it.") from None


def _survey(archive: Archive, names: list[str]) -> tuple[Counter[tuple[int, int]], Literal["L", "RGB"]]:
    """Reads only the headers."""
    sizes: Counter[tuple[int, int]] = Counter()
    modes = set()
    for name in names:
        with _opened(archive, name) as image:
            sizes[image.height, image.width] += 1
            modes.add(image.mode)
        if image.mode in ("I", "F"):
            raise Invalid.at("file", f"{name!r} has pixels with no fixed range. Upload such data as .npz.")
    return sizes, "L" if modes <= GREY_MODES else "RGB"


def _choose_size(sizes: Counter[tuple[int, int]], side: int | None) -> tuple[int, int]:
    if side is None and len(sizes) == 1 and max(size := next(iter(sizes))) <= LARGEST_SIDE_KEPT:
        return size
    side = side or min(LARGEST_SIDE_CHOSEN, statistics.median_low(map(min, sizes.elements())))
    return side, side


def _decode(
    archive: Archive, names: list[str], target: ImageFormat, shape: tuple[int, int, int]
) -> Iterator[NDArray[np.uint8]]:
    rows = rows_in_a_chunk(shape)
    for start in range(0, len(names), rows):
        batch = names[start : start + rows]
        chunk = np.empty((len(batch), *shape), np.uint8)
        for sample, name in zip(chunk, batch, strict=True):
            with _opened(archive, name) as image:
                sample[:] = np.atleast_3d(np.asarray(_converted(image, target))).transpose(2, 0, 1)
        yield chunk


def _converted(image: Image.Image, target: ImageFormat) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # convert() would clip these to 255 instead of scaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    height, width = target.size
    return image.convert(target.mode).resize((width, height), Image.Resampling.BILINEAR)
