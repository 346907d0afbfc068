"""Chooses the size, the mode, the depth and the background that suit all the images of an upload."""

import statistics
from collections import Counter
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from normlab.datasets.archive import Files
from normlab.datasets.format import ImageFormat
from normlab.datasets.images.pixels import Depth, depth_of, loses_depth, open_image, upright_size
from normlab.datasets.names import some_of
from normlab.datasets.options import DatasetOptions
from normlab.errors import Invalid

LARGEST_SIDE_KEPT = 256
LARGEST_SIDE_CHOSEN = 64
BACKGROUNDS = np.array([255, 0, 128, 192, 64])
ENOUGH_CONTRAST = 48
FITTED = {"stretch": "stretched", "crop": "cropped", "pad": "padded"}


def choose_format(
    files: Files, names: list[str], options: DatasetOptions, warnings: list[str]
) -> ImageFormat:
    sizes: Counter[tuple[int, int]] = Counter()
    example_of_depth: dict[Depth, str] = {}
    contrasts = np.full(len(BACKGROUNDS), 255.0)
    is_grey, transparent, animated, flattened = True, 0, [], []
    for name in names:
        with open_image(files, name) as image:
            example_of_depth.setdefault(depth := depth_of(image), name)
            if loses_depth(image):
                flattened.append(name)
            is_grey &= Image.getmodebase(image.mode) == "L"
            sizes[upright_size(image)] += 1
            if image.format != "MPO" and getattr(image, "is_animated", False):
                animated.append(name)
            may_show_ground = image.has_transparency_data and (depth == 8 or image.mode == "RGBA")
            if may_show_ground and (contrast := _contrast(image)) is not None:
                contrasts, transparent = np.minimum(contrasts, contrast), transparent + 1

    # The first that shows every image's ink, or else the one that comes closest.
    background = int(BACKGROUNDS[np.minimum(contrasts, ENOUGH_CONTRAST).argmax()])
    if transparent:
        colour = {255: "white", 0: "black"}.get(background, "grey")
        warnings.append(
            f"{transparent:,} of {len(names):,} images have transparent parts, which became {colour}."
        )
    if animated:
        warnings.append(
            f"These images have several frames, and only the first was read: {some_of(animated)}."
        )
    if flattened:
        warnings.append(
            f"These images have 16 bits in a form of which only the top 8 can be read: {some_of(flattened)}. "
            "Save them as PNG or TIFF without alpha."
        )
    depth = _choose_depth(example_of_depth, warnings)
    mode: Literal["L", "RGB", "F"] = "RGB" if not is_grey else "L" if depth == 8 else "F"
    size = _choose_size(sizes, options.image_size)
    warnings.extend(_size_warnings(sizes, size, options))
    return ImageFormat(
        size=size, mode=mode, resize="bilinear", fit=options.fit, depth=depth, background=background
    )


def _contrast(image: Image.Image) -> NDArray[np.float64] | None:
    """How far what is visible lies from each background, on average. None if nothing or all is visible."""
    image = image.convert("RGBA")
    if image.getchannel("A").getextrema() in ((0, 0), (255, 255)):
        return None
    image.thumbnail((128, 128))
    pixels = np.asarray(image, np.float32).reshape(-1, 4)
    colours, opacity = pixels[:, :3], pixels[:, 3:]
    distance = np.maximum(
        colours.max(1, keepdims=True) - BACKGROUNDS, BACKGROUNDS - colours.min(1, keepdims=True)
    )
    return np.asarray((distance * opacity).sum(axis=0) / opacity.sum()) if opacity.any() else None


def _choose_depth(examples: dict[Depth, str], warnings: list[str]) -> Depth:
    if 8 in examples and 32 in examples:
        raise Invalid.at(
            "file",
            f"{examples[32]!r} has pixels with no fixed range, so it cannot be mixed with 8-bit images "
            f"such as {examples[8]!r}. Save them all alike.",
        )
    if len(examples) > 1:
        scaled = " Bytes were scaled to run to 65,535." if 8 in examples else ""
        warnings.append(
            f"The images differ in their depth, as {some_of(list(examples.values()))} do.{scaled}"
        )
    return max(examples)


def _choose_size(sizes: Counter[tuple[int, int]], side: int | None) -> tuple[int, int]:
    if side is None and len(sizes) == 1 and max(size := next(iter(sizes))) <= LARGEST_SIDE_KEPT:
        return size
    side = side or min(LARGEST_SIDE_CHOSEN, statistics.median_low(map(min, sizes.elements())))
    return side, side


def _size_warnings(
    sizes: Counter[tuple[int, int]], size: tuple[int, int], options: DatasetOptions
) -> list[str]:
    if not (resized := sizes.total() - sizes[size]):
        return []
    height, width = size
    usual = sorted(sizes.elements(), key=min)[sizes.total() // 2]
    counted = f"{resized:,} of {sizes.total():,} images were"
    if options.image_size is None and min(usual) > height:
        warning = (
            f"{counted} shrunk to {height}×{width} pixels, from about {usual[0]}×{usual[1]}, and lost "
            f"their fine detail. To keep more, set `image_size`, such as to {min(224, min(usual))}."
        )
    else:
        warning = f"{counted} resized to {height}×{width}. `image_size` sets another size."
    if reshaped := sum(count for (rows, columns), count in sizes.items() if rows * width != columns * height):
        others = " or ".join(fit for fit in FITTED if fit != options.fit)
        warning += (
            f" {reshaped:,} had another shape, and were {FITTED[options.fit]}; `fit` can also be {others}."
        )
    return [warning]
