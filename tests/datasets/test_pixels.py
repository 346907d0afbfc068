"""Transparency, depth, orientation and fit."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps

from normlab.datasets.archive import Files, Scratch
from normlab.datasets.format import ImageFormat
from normlab.datasets.images.pixels import read_pixels, to_pixels
from normlab.datasets.prepare import prepare_file
from normlab.limits import Limits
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


def deep_png(values, colour_type):
    return png(
        (7, 5), bits=16, colour_type=colour_type, lines=[row.astype(">u2").tobytes() for row in values]
    )


def deep_tiff(values, order, tags):
    """Of one strip, which `tags` may say is deflated."""
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if tags.get(259) == 8 else strip
    tags = {256: 7, 257: 5, 258: 16, 259: 1, 273: 8, 277: values.shape[2], 278: 5, 279: len(strip)} | tags
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags))
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def with_channel(values, value):
    return np.dstack([values, np.full((5, 7), value)])


FIFTH = 13107  # Of 65,535.
DEEP_FILES = {
    "png": (deep_png(TWELVE_BITS, 2), TWELVE_BITS),
    "png with alpha": (deep_png(with_channel(TWELVE_BITS, FIFTH), 6), TWELVE_BITS / 5 + 4 * FIFTH),
    "grey png with alpha": (deep_png(with_channel(TWELVE_BITS[..., :1], 65535), 4), TWELVE_BITS[..., :1]),
    "ppm": (b"P6 7 5 65535 " + TWELVE_BITS.astype(">u2").tobytes(), TWELVE_BITS),
    "plain ppm": (f"P3 7 5 {FIFTH} {' '.join(map(str, TWELVE_BITS.flat))}".encode(), TWELVE_BITS * 5),
    "tiff": (deep_tiff(TWELVE_BITS, ">", {262: 2}), TWELVE_BITS),
    "turned tiff": (deep_tiff(TWELVE_BITS, "<", {262: 2, 259: 8, 274: 3}), TWELVE_BITS[::-1, ::-1]),
    "premultiplied tiff": (
        deep_tiff(with_channel(TWELVE_BITS, FIFTH), "<", {262: 2, 338: 1}),
        TWELVE_BITS + 4.0 * FIFTH,
    ),
    "cmyk": (deep_tiff(with_channel(TWELVE_BITS, 0), "<", {262: 5}), 65535 - TWELVE_BITS),
    "deflated cmyk": (deep_tiff(with_channel(TWELVE_BITS, 0), ">", {262: 5, 259: 8}), 65535 - TWELVE_BITS),
}


@pytest.mark.parametrize(("content", "expected"), DEEP_FILES.values(), ids=DEEP_FILES)
def test_sixteen_bit_channels_keep_both_bytes_from_a_file_and_from_pillow(read, content, expected):
    dataset = read(upload(content))
    opened = to_pixels(Image.open(io.BytesIO(content)), dataset.manifest.image, "new")

    np.testing.assert_allclose(dataset.test.x[0], expected.transpose(2, 0, 1), atol=0.01)
    np.testing.assert_array_equal(opened, dataset.test.x[0])
    assert dataset.manifest.shape[0] == expected.shape[2]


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


def exif_data(*entries):
    """Each entry is a tag, a type, a count and four bytes."""
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + packed + bytes(20)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_mistyped_exif_tag_changes_nothing(tmp_path, format):
    turned = (ExifTags.Base.Orientation, 3, 1, b"\6")
    tags = ("Make", "XResolution", "ResolutionUnit", "YCbCrPositioning", "ExifOffset", "GPSInfo")
    values = [(kind, count, value) for kind in range(14) for count, value in ((1, b"\x08"), (2, b"ab"))]
    target, files = (
        ImageFormat(size=(8, 16), mode="RGB", resize="bilinear"),
        Files({"a": tmp_path / "a"}, Scratch(tmp_path, Limits())),
    )

    def pixels(exif):
        (tmp_path / "a").write_bytes(saved(Image.fromarray(NOISE), format, exif=exif))
        return read_pixels(files, "a", target).tolist()

    expected, unturned = pixels(exif_data(turned)), pixels(b"")
    assert expected != unturned
    for tag, value in itertools.product(tags, values):
        assert pixels(exif_data(turned, (ExifTags.Base[tag], *value))) == expected, (tag, value)
    for exif in (b"Exif\0\0nonsense", b"Exif\0\0II*\0", exif_data((turned[0], 2, 3, b"up"))):
        assert pixels(exif) == unturned


def disc(width, height):
    """A white disc in the middle, and red corners."""
    image = Image.new("RGB", (width, height), "red")
    ImageDraw.Draw(image).circle((width / 2, height / 2), min(width, height) / 3, "white")
    return saved(image, compress_level=1)


@pytest.mark.parametrize(
    ("sizes", "stored", "network_size"),
    [
        ([(640, 480)], (192, 256), 64),
        ([(333, 500)], (255, 170), 64),
        ([(400, 300), (300, 400), (600, 200)], (256, 256), 64),
        ([(224, 224)], (224, 224), 64),
        ([(96, 120)], (120, 96), None),
        ([(60, 40), (48, 32)], (32, 48), None),
    ],
)
def test_photographs_keep_their_proportions_and_their_edges(read, sizes, stored, network_size):
    dataset = read(upload(*(disc(*size) for size in sizes)))

    assert (dataset.manifest.image.size, dataset.manifest.image.network_size) == (stored, network_size)
    for (width, height), (red, green, _) in zip(sizes, dataset.test.x, strict=False):
        rows, columns = ((green > 127).any(axis).sum() for axis in (1, 0))
        assert rows == pytest.approx(columns, abs=1)
        assert (red > 127).any(0).sum() / (red > 127).any(1).sum() == pytest.approx(width / height, rel=0.01)


def test_a_strip_thinner_than_a_pixel_is_kept(read):
    assert read(upload(disc(300, 3)), image_size=8).test.x[0, 0].any(1).sum() == 1


def test_images_that_would_pass_the_limit_get_fewer_pixels(tmp_path):
    (tmp_path / "upload").write_bytes(upload(disc(400, 300)))
    manifest = prepare_file(tmp_path / "upload", tmp_path / "data", limits=Limits(max_unpacked_bytes=100_000))
    assert manifest.shape == (3, 62, 83)


def test_further_frames_are_named(read):
    stack = saved(Image.fromarray(NOISE), "TIFF", save_all=True, append_images=[Image.fromarray(NOISE)])
    assert "several frames" in read(upload(stack)).manifest.warnings[0]
