"""Chooses the size, the mode, the depth and the background that suit all the images of an upload."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from normlab.datasets.archive import Files
from normlab.datasets.format import ImageFormat
from normlab.datasets.images.depth import Depth, depth_of, is_grey
from normlab.datasets.images.orientation import upright_size
from normlab.datasets.images.pixels import open_image
from normlab.datasets.names import some_of
from normlab.datasets.options import DatasetOptions
from normlab.errors import Invalid

LONGEST_SIDE = 256  # Most pretrained models take 224.
NETWORK_SIDE, LARGEST_SIDE_NOT_SHRUNK = 64, 128
COMMON_SHAPES = (0.1, 0.9)
# Very many images get fewer pixels each, rather than a refusal.
SHARE_OF_LIMIT = 0.95
BACKGROUNDS = np.array([255, 0, 128, 192, 64])
ENOUGH_CONTRAST = 48
FITTED = {"stretch": "stretched", "crop": "cropped", "pad": "padded with black"}

Sizes = Counter[tuple[int, int]]
"""How many images have each height and width."""


def choose_format(
    files: Files, names: list[str], options: DatasetOptions, warnings: list[str]
) -> tuple[ImageFormat, list[str]]:
    """Also what was decided about their size."""
    sizes: Sizes = Counter()
    example_of_depth: dict[Depth, str] = {}
    contrasts = np.full(len(BACKGROUNDS), 255.0)
    are_grey, transparent, animated = True, 0, []
    for name in names:
        with open_image(files, name) as image:
            example_of_depth.setdefault(depth := depth_of(image), name)
            are_grey &= is_grey(image)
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
    depth = _choose_depth(example_of_depth, warnings)
    mode: Literal["L", "RGB", "F"] = "RGB" if not are_grey else "L" if depth == 8 else "F"
    pixel_bytes = (3 if mode == "RGB" else 1) * (1 if depth == 8 else 4)
    if options.image_size:
        size, network_size = (options.image_size, options.image_size), None
    else:
        size = _choose_size(
            sizes, int(SHARE_OF_LIMIT * files.scratch.limits.max_unpacked_bytes / pixel_bytes)
        )
        network_size = _network_size(sizes, size)
    target = ImageFormat(
        size=size,
        mode=mode,
        resize="bilinear",
        fit=options.fit,
        depth=depth,
        background=background,
        network_size=network_size,
        square_fit=options.fit,
    )
    return target, list(_size_decisions(sizes, target))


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


def _choose_size(sizes: Sizes, most_pixels: int) -> tuple[int, int]:
    """The median image's longer side, and the shape nearest to a square among those that are common."""
    if len(sizes) == 1 and max(size := next(iter(sizes))) <= LONGEST_SIDE:
        return size
    heights, widths = np.array(list(sizes.elements())).T
    ratio = float(np.clip(1, *np.quantile(widths / heights, COMMON_SHAPES, method="nearest")))
    elongation = max(ratio, 1 / ratio)
    longer = min(
        statistics.median_low(map(max, sizes.elements())),
        LONGEST_SIDE,
        math.sqrt(most_pixels / sizes.total() * elongation),
    )
    # The longer side follows from the shorter, so that an image of this shape fills both.
    shorter = max(int(longer / elongation + 1e-6), 1)
    longer = min(round(shorter * elongation), LONGEST_SIDE)
    return (shorter, longer) if ratio >= 1 else (longer, shorter)


def _network_size(sizes: Sizes, size: tuple[int, int]) -> int | None:
    is_small = set(sizes) == {size} and math.prod(size) <= LARGEST_SIDE_NOT_SHRUNK**2
    return None if is_small or max(size) <= NETWORK_SIDE else NETWORK_SIDE


def _size_decisions(sizes: Sizes, target: ImageFormat) -> Iterator[str]:
    height, width = target.size
    if resized := sizes.total() - sizes[target.size]:
        usual = sorted(sizes.elements(), key=max)[sizes.total() // 2]
        yield (
            f"{resized:,} of {sizes.total():,} images were resized to {height}×{width} pixels, from about "
            f"{usual[0]}×{usual[1]}. `image_size` sets another size."
        )
    if reshaped := sum(count for size, count in sizes.items() if _has_other_shape(size, target.size)):
        others = " or ".join(fit for fit in FITTED if fit != target.fit)
        yield (
            f"{reshaped:,} of {sizes.total():,} images had another shape, and were {FITTED[target.fit]}. "
            f"`fit` can also be {others}."
        )
    if side := target.network_size:
        yield (
            f"A network that is not pretrained shrinks the images to {side} pixels. "
            "A spec's `network.image_size` sets another size."
        )


def _has_other_shape(size: tuple[int, int], target: tuple[int, int]) -> bool:
    """By more than the pixel that rounding can cost."""
    return abs(size[0] * target[1] - size[1] * target[0]) > max(size)
