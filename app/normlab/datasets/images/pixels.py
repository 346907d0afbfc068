"""Turns an image file into a model's input. An upload and new data both go through here."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from normlab.datasets.archive import Files, check_limit
from normlab.datasets.format import ImageFormat
from normlab.errors import Invalid, TooLarge

# Pillow knows many more formats, and hands some of them to other programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SUFFIXES = tuple(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS)
BYTE_TO_16_BITS = 257
SIXTEEN_BIT_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
AS_ARRAYS = "Pillow cannot read such a TIFF: save the images as arrays in an .npz."

Depth = Literal[8, 16, 32]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


@contextmanager
def open_image(files: Files, name: str) -> Iterator[Image.Image]:
    """Its size is checked from its header, before anything is decoded."""
    try:
        with files.open(name) as stream:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(stream, formats=FORMATS)
            finding = f"{name!r} must be shrunk first: it has {{}} pixels"
            check_limit(image.width * image.height, "max_image_pixels", files.scratch.limits, finding)
            if _has_deep_planes(image):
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


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Height and width. Pillow turns a TIFF by itself."""
    is_turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.width, image.height) if is_turned else (image.height, image.width)


def depth_of(image: Image.Image) -> Depth:
    """Of an image that is not loaded yet: once it is, colour has lost all but its top 8 bits."""
    if image.mode.startswith("I;16") or _sixteen_bit_colour(image):
        return 16
    if image.mode == "I" and image.format == "PPM":
        return 16
    return 32 if image.mode in ("I", "F") else 8


def loses_depth(image: Image.Image) -> bool:
    """The 16-bit kinds of which Pillow gives only 8 bits: grey PNG with alpha, CMYK, and colour PPM."""
    arguments = image.tile[0].args if isinstance(image, ImageFile.ImageFile) and image.tile else None
    if image.format == "PPM" and isinstance(arguments, tuple):
        return image.mode == "RGB" and arguments[-1] > 255
    return ";16" in _raw_mode(arguments) and image.format != "BMP" and depth_of(image) == 8


def dtype_of(target: ImageFormat) -> np.dtype[Any]:
    return np.dtype(np.uint8 if target.depth == 8 else np.float32)


def read_pixels(files: Files, name: str, target: ImageFormat) -> NDArray[Any]:
    with open_image(files, name) as image:
        if target.depth == 8 or not _sixteen_bit_colour(image):
            return to_pixels(image, target, name)
        high = np.asarray(ImageOps.exif_transpose(image), np.float32)
    with open_image(files, name) as image:
        _swap_byte_order(image)
        planes = 256 * high + np.asarray(ImageOps.exif_transpose(image))
    if planes.shape[2] == 4:
        opacity = planes[..., 3:] / 65535 if image.mode == "RGBA" else 1
        planes = planes[..., :3] * opacity + BYTE_TO_16_BITS * (target.background or 0) * (1 - opacity)
    return _fit_planes(planes, target)


def to_pixels(image: Image.Image, target: ImageFormat, name: str) -> NDArray[Any]:
    """Channels, height and width. The image itself stays as it is."""
    depth = 8 if image.mode in ("RGB", "RGBA") else depth_of(image)
    if {depth, target.depth} == {8, 32}:
        kinds = ("bytes", "pixels of no fixed range")
        found, wanted = kinds if depth == 8 else kinds[::-1]
        raise Invalid.at("file", f"{name!r} has {found}, and the dataset's other images have {wanted}.")
    image = ImageOps.exif_transpose(image)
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
        raise Invalid.at("file", f"{name!r} has pixels that are no finite numbers. Mend or remove it.")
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
    bring_to_size = ImageOps.fit if target.fit == "crop" else ImageOps.pad
    return bring_to_size(image, (width, height), Image.Resampling.BILINEAR)


def _sixteen_bit_colour(image: Image.Image) -> bool:
    return any(SIXTEEN_BIT_COLOUR.fullmatch(_raw_mode(tile.args)) for tile in getattr(image, "tile", [])[:1])


def _has_deep_planes(image: Image.Image) -> bool:
    """Pillow reads these as noise."""
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    return is_planar and 16 in tags.get(ExifTags.Base.BitsPerSample, ())


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _swap_byte_order(image: Any) -> None:
    """Pillow keeps one byte of 16-bit colour. Told the opposite byte order, it keeps the other."""
    for index, tile in enumerate(image.tile):
        layout, order = _raw_mode(tile.args)[:-1], _raw_mode(tile.args)[-1]
        swapped = layout + ("L" if order == "B" or (order == "N" and sys.byteorder == "big") else "B")
        image.tile[index] = tile._replace(
            args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:])
        )
