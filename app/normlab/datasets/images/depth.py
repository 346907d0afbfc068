"""Both bytes of 16-bit images. Pillow has no mode for several such channels, and would keep the top one."""

import io
import re
import sys
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from normlab.datasets.images.orientation import upright

WHITE = 65_535
BYTE_TO_16_BITS = 257

_RAW_MODE = re.compile(r"(LA|RGB[AaX]?|CMYK);16([BLN])")

Depth = Literal[8, 16, 32]


def depth_of(image: Image.Image) -> Depth:
    """Of an image that is not loaded yet: once it is, colour has lost all but its top 8 bits."""
    if image.mode.startswith("I;16") or deep_channels(image) or (image.mode, image.format) == ("I", "PPM"):
        return 16
    return 32 if image.mode in ("I", "F") else 8


def is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" or deep_channels(image) == "LA"


def deep_channels(image: Image.Image) -> str | None:
    """Such as RGB or LA, if the file has several channels of 16 bits."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return None
    if image.format == "PPM":
        return "RGB" if image.mode == "RGB" and _largest_value(image) > 255 else None
    found = _RAW_MODE.fullmatch(_raw_mode(image.tile[0]))
    return found[1] if found else None


def has_deep_planes(image: Image.Image) -> bool:
    """Pillow reads these as noise."""
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    return is_planar and 16 in tags.get(ExifTags.Base.BitsPerSample, ())


def read_deep_channels(image: Any, background: int) -> NDArray[np.floating]:
    """Height, width, and grey or RGB, of an image that has `deep_channels`. `background` runs to 255."""
    channels, ground = deep_channels(image), BYTE_TO_16_BITS * background
    image.fp.seek(0)
    content = image.fp.read()
    if image.format == "PPM":
        return _read_ppm(image, content)
    if channels == "LA":  # Its four bytes to a pixel pass through unchanged as RGBA.
        values = _decode(content, "RGBA").view(">u2").astype(np.float32)
    else:
        # Told the opposite byte order, Pillow keeps the other byte. It must not divide either by alpha.
        raw_mode = _raw_mode(image.tile[0]).replace("RGBa", "RGBA")
        is_big_endian = raw_mode[-1] == "B" or (raw_mode[-1] == "N" and sys.byteorder == "big")
        high, low = _decode(content, raw_mode), _decode(content, raw_mode[:-1] + "BL"[is_big_endian])
        values = 256 * high.astype(np.float32) + low
    colours, last = values[..., :-1], values[..., -1:] / WHITE
    match channels:
        case "LA" | "RGBA":
            return colours * last + ground * (1 - last)
        case "RGBa":
            return colours + ground * (1 - last)
        case "CMYK":
            return (WHITE - colours) * (1 - last)
    return values[..., :3]


def _decode(content: bytes, raw_mode: str) -> NDArray[np.uint8]:
    image = Image.open(io.BytesIO(content))
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(upright(image))


def _read_ppm(image: ImageFile.ImageFile, content: bytes) -> NDArray[np.float32]:
    """As a grey image of three times the width, whose depth Pillow keeps."""
    kind = b"P2" if content.startswith(b"P3") else b"P5"
    header = b"%b %d %d %d\n" % (kind, 3 * image.width, image.height, _largest_value(image))
    grey = Image.open(io.BytesIO(header + content[image.tile[0].offset :]))
    return np.asarray(grey, np.float32).reshape(image.height, image.width, 3)


def _largest_value(ppm: ImageFile.ImageFile) -> int:
    arguments = ppm.tile[0].args
    return int(arguments[-1]) if isinstance(arguments, tuple) else 255


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)
