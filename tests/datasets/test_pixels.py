"""Transparency, depth, orientation and fit."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.datasets.prepared import png, saved, zipped

NOISE = np.random.default_rng(0).integers(0, 256, (16, 8, 3), np.uint8)
STROKE = np.eye(6, dtype=np.uint8)


def upload(*contents):
    """The contents in every class of every split."""
    folders = [f"{split}/{label}" for split in ("train", "val", "test") for label in "ab"]
    return zipped({f"{folder}/{n}.png": content for folder in folders for n, content in enumerate(contents)})


def sketch(ink, kind="RGBA"):
    """A diagonal that only transparency tells from its ground."""
    if kind == "P":
        image = Image.fromarray(STROKE).convert("P")
        image.putpalette([ink] * 6)
        return saved(image, transparency=0)
    if kind == "key":
        return saved(Image.fromarray(np.where(STROKE, ink, ink ^ 1).astype(np.uint8)), transparency=ink ^ 1)
    image = Image.new(kind.removesuffix("A"), (6, 6), (ink,) * (len(kind) - 1))
    image.putalpha(Image.fromarray(STROKE * 255))
    return saved(image)


@pytest.mark.parametrize("kind", ["RGBA", "LA", "P", "key"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (128, 255), (255, 0)])
def test_ink_on_transparency_stays_visible(read, ink, ground, kind):
    assert read(upload(sketch(ink, kind))).test.x[0, 0].tolist() == np.where(STROKE, ink, ground).tolist()


def test_black_and_white_ink_get_a_grey_ground(read):
    dataset = read(upload(sketch(0), sketch(255)))
    assert dataset.test.x[:2, 0, 0, :2].tolist() == [[0, 128], [255, 128]]
    assert dataset.manifest.warnings == ["12 of 12 images have transparent parts, which became grey."]


TWELVE_BITS = np.random.default_rng(0).integers(0, 4096, (5, 7, 3)).astype(np.uint16)


@pytest.mark.parametrize(
    ("pixels", "format"),
    [
        (TWELVE_BITS[..., 0], "PNG"),
        (TWELVE_BITS[..., 0].astype(">u2"), "TIFF"),
        (TWELVE_BITS[..., 0], "PPM"),
        (TWELVE_BITS[..., 0].astype(np.int32) - 1000, "TIFF"),
        (TWELVE_BITS[..., 0] / np.float32(-7e6), "TIFF"),
    ],
)
def test_deep_images_keep_their_values(read, pixels, format):
    dataset = read(upload(saved(Image.fromarray(pixels), format)))
    assert (dataset.test.x.dtype, dataset.manifest.image.mode) == (np.float32, "F")
    np.testing.assert_array_equal(dataset.test.x[0, 0], pixels)


def test_sixteen_bit_colour_keeps_both_bytes(read):
    content = png((7, 5), bits=16, colour_type=2, lines=[row.astype(">u2").tobytes() for row in TWELVE_BITS])
    np.testing.assert_array_equal(read(upload(content)).test.x[0], TWELVE_BITS.transpose(2, 0, 1))


@pytest.mark.parametrize(
    "content",
    [png((1, 1), bits=16, colour_type=4, lines=[b"\1\2\xff\xff"]), b"P6 1 1 65535 \1\2\3\4\5\6"],
)
def test_depth_that_cannot_be_kept_is_named(read, content):
    assert "only the top 8 can be read" in read(upload(content)).manifest.warnings[0]


def test_sixteen_bit_planes_are_refused(refusal):
    tags = {256: 1, 257: 1, 258: 16, 259: 1, 262: 2, 273: 0, 277: 3, 278: 1, 279: 6, 284: 2}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    assert "in a plane of its own" in refusal(upload(b"II*\0\x08\0\0\0\x0a\0" + entries + bytes(4)))


def test_bytes_among_sixteen_bits_are_scaled_up(read):
    dataset = read(
        upload(saved(Image.fromarray(TWELVE_BITS[..., 0])), saved(Image.new("RGB", (7, 5), "red")))
    )
    assert dataset.test.x[:2, :, 0, 0].tolist() == [[TWELVE_BITS[0, 0, 0]] * 3, [65535, 0, 0]]
    assert "differ in their depth" in dataset.manifest.warnings[0]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_an_image_is_measured_once_it_is_upright(read, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = np.repeat(np.arange(0, 256, 16, dtype=np.uint8), 24).reshape(16, 8, 3)
    content = saved(Image.fromarray(upright).rotate(90, expand=True), format, exif=exif, lossless=True)
    dataset = read(upload(content))
    assert dataset.manifest.shape == (3, 16, 8)
    assert np.abs(dataset.test.x[0].transpose(1, 2, 0) - upright.astype(int)).max() <= (
        4 if format == "JPEG" else 0
    )


@pytest.mark.parametrize(("fit", "expected"), [("crop", ImageOps.fit), ("pad", ImageOps.pad)])
def test_fit(read, fit, expected):
    dataset = read(upload(saved(Image.fromarray(NOISE))), image_size=4, fit=fit)
    pixels = np.asarray(expected(Image.fromarray(NOISE), (4, 4), Image.Resampling.BILINEAR))
    np.testing.assert_array_equal(dataset.test.x[0], pixels.transpose(2, 0, 1))
    assert dataset.manifest.image.fit == fit


def test_shrunk_photographs_name_the_options(read):
    warning = read(upload(saved(Image.fromarray(NOISE).resize((400, 300)), "JPEG"))).manifest.warnings[0]
    assert "shrunk to 64×64 pixels, from about 300×400" in warning
    assert "set `image_size`, such as to 224" in warning
    assert "were stretched; `fit` can also be crop or pad" in warning


def test_further_frames_are_named(read):
    stack = saved(Image.fromarray(NOISE), "TIFF", save_all=True, append_images=[Image.fromarray(NOISE)])
    assert "several frames" in read(upload(stack)).manifest.warnings[0]
