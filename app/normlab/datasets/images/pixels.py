"""Turns an image file into a model's input. An upload and new data both go through here."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from normlab.datasets.archive import Files, check_limit
from normlab.datasets.format import ImageFormat
from normlab.datasets.images.depth import (
    BYTE_TO_16_BITS,
    deep_channels,
    depth_of,
    has_deep_planes,
    read_deep_channels,
)
from normlab.datasets.images.orientation import upright
from normlab.errors import Invalid, TooLarge

# Pillow knows many more formats, and hands some of them to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SUFFIXES = tuple(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS)
AS_ARRAYS = "Pillow cannot read such a TIFF: save the images as arrays in an .npz."


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@contextmanager
def open_image(files: Files, name: str) -> Iterator[Image.Image]:
    """Its size is checked from its header, before anything is decoded."""
    try:
        with files.open(name) as stream:
            with warnings.catch_warnings(action="ignore"):  # Of its size, or of faults in its EXIF data.
                image = Image.open(stream, formats=FORMATS)
            finding = f"{name!r} must be shrunk first: it has {{}} pixels"
            check_limit(image.width * image.height, "max_image_pixels", files.scratch.limits, finding)
            if has_deep_planes(image):
                raise Invalid.at(
                    "file", f"{name!r} keeps each 16-bit colour in a plane of its own. {AS_ARRAYS}"
                )
            yield image
    except UnidentifiedImageError:
        advice = "Remove or replace it."
        if name.lower().endswith((".tif", ".tiff")):
            advice += f" Or it has 64-bit floats, floats in colour, or more than four channels. {AS_ARRAYS}"
        raise Invalid.at("file", f"{name!r} is not an image, or is damaged. {advice}") from None
    except Image.DecompressionBombError:
        raise TooLarge(f"{name!r} has too many pixels to be read, and must be shrunk first.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise Invalid.at("file", f"{name!r} cannot be read ({error}). Remove or replace it.") from None


def dtype_of(target: ImageFormat) -> np.dtype[Any]:
    return np.dtype(np.uint8 if target.depth == 8 else np.float32)


def read_pixels(files: Files, name: str, target: ImageFormat) -> NDArray[Any]:
    with open_image(files, name) as image:
        return to_pixels(image, target, name)


def to_pixels(image: Image.Image, target: ImageFormat, name: str) -> NDArray[Any]:
    """Channels, height and width. The image itself stays as it is."""
    if deep_channels(image) and target.depth > 8:
        return _fit_planes(read_deep_channels(image, target.background or 0), target)
    depth = 8 if deep_channels(image) else depth_of(image)
    if {depth, target.depth} == {8, 32}:
        kinds = ("bytes", "pixels of no fixed range")
        found, wanted = kinds if depth == 8 else kinds[::-1]
        raise Invalid.at("file", f"{name!r} has {found}, and the dataset's other images have {wanted}.")
    image = upright(image)
    if depth == 8 and target.background is not None and image.has_transparency_data:
        ground = Image.new("RGBA", image.size, (*[target.background] * 3, 255))
        image = Image.alpha_composite(ground, image.convert("RGBA"))
    if target.depth == 8:
        if depth == 16:  # convert() would clip these to 255 instead of scaling them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return np.atleast_3d(np.asarray(_fit(image.convert(target.mode), target))).transpose(2, 0, 1)
    if depth == 8:
        planes = (
            np.asarray(image.convert("RGB" if target.mode == "RGB" else "L"), np.float32) * BYTE_TO_16_BITS
        )
    elif not np.isfinite(planes := np.asarray(image, np.float32)).all():
        raise Invalid.at("file", f"{name!r} has pixels that are no finite numbers. Fix or remove it.")
    return _fit_planes(np.atleast_3d(planes), target)


def _fit_planes(planes: NDArray[Any], target: ImageFormat) -> NDArray[np.float32]:
    """One channel at a time, since Pillow has no colour mode for floats."""
    if target.mode == "F" and planes.shape[2] == 3:
        planes = planes @ np.array([[0.299], [0.587], [0.114]], np.float32)  # As Pillow makes grey.
    fitted = np.stack(
        [np.asarray(_fit(Image.fromarray(plane), target)) for plane in planes.transpose(2, 0, 1)]
    )
    return np.broadcast_to(fitted, (3 if target.mode == "RGB" else 1, *target.size))


def _fit(image: Image.Image, target: ImageFormat) -> Image.Image:
    height, width = target.size
    if target.fit == "stretch":
        return image.resize((width, height), Image.Resampling.BILINEAR)
    if target.fit == "crop":
        return ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    # Pillow refuses a strip that would come out thinner than a pixel.
    pixel = math.ceil(max(image.width / width, image.height / height))
    if min(image.size) <= pixel / 2:
        image = image.resize((max(image.width, pixel), max(image.height, pixel)))
    return ImageOps.pad(image, (width, height), Image.Resampling.BILINEAR)
