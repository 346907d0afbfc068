import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.datasets.prepared import picture, zipped

RED, BLUE = (255, 0, 0), (0, 0, 255)


def folders(prefix="", count=5, classes=("red", "blue")):
    colours = zip(classes, (RED, BLUE), strict=True)
    return {f"{prefix}{name}/{n}.png": picture(colour) for name, colour in colours for n in range(count)}


def with_test_image(read, content, **options):
    dataset = read(zipped(folders("train/") | {"test/red/it.png": content}), **options)
    return dataset.test.x[0]


def test_each_folder_is_a_class(read):
    dataset = read(zipped(folders()))
    assert dataset.manifest.class_counts == {"blue": 5, "red": 5}
    assert dataset.manifest.image.model_dump() == {"size": (4, 4), "mode": "RGB", "resize": "bilinear"}
    assert dataset.manifest.warnings == []
    assert dataset.train.x[:, :, 0, 0].tolist() == [list((BLUE, RED)[y]) for y in dataset.train.y]


def test_wrapping_folders_litter_and_the_order_of_entries_change_nothing(read):
    litter = [
        "__MACOSX/my/red/._0.png",
        "my/red/._0.png",
        "my/.DS_Store",
        "my/data/red/Thumbs.db",
        "my/data/",
    ]
    messy = dict(reversed(folders("my/data/").items())) | dict.fromkeys(litter, b"")
    windows = {name.replace("/", "\\"): content for name, content in folders("my/").items()}
    assert read(zipped(messy)).manifest == read(zipped(windows)).manifest == read(zipped(folders())).manifest


def test_given_splits(read):
    dataset = read(zipped(folders("a/Train/") | folders("a/validation/", 2) | folders("a/seg_test/", 3)))
    assert dataset.manifest.splits.model_dump() == {"train": 10, "val": 4, "test": 6}


@pytest.mark.parametrize("inner", ["", "/images"])
@pytest.mark.parametrize("name", ["train", "test_tube"])
def test_a_class_may_sound_like_a_split(read, name, inner):
    dataset = read(zipped(folders(classes=(f"car{inner}", f"{name}{inner}"))))
    assert dataset.manifest.classes == ["car", name]


def test_what_is_left_out_is_named(read):
    manifest = read(zipped(folders("a/") | {"a/cover.png": picture(RED), "a/red/x.heic": b""})).manifest
    assert manifest.class_counts == {"blue": 5, "red": 5}
    assert ["'a/cover.png'" in manifest.warnings[0], "'a/red/x.heic'" in manifest.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (picture(RED, (31, 9), format="BMP"), RED),
        (picture((*BLUE, 255), mode="RGBA"), BLUE),
        (picture(BLUE, mode="P", format="GIF"), BLUE),
        (picture((0, 255, 255, 0), mode="CMYK", format="TIFF"), RED),
        (picture(77, mode="L", format="JPEG"), (77, 77, 77)),
        (picture(0x8000, mode="I;16"), (128, 128, 128)),
    ],
    ids=["size", "alpha", "palette", "cmyk", "grey", "16 bits"],
)
def test_mixed_sizes_and_modes(read, content, colour):
    assert with_test_image(read, content).transpose(1, 2, 0).tolist() == [[list(colour)] * 4] * 4


def test_grey_images_keep_one_channel_and_their_size(read):
    files = {f"{label}/{n}.png": picture(n, (7, 3), "L") for label in "ab" for n in range(5)}
    assert read(zipped(files)).manifest.shape == (1, 3, 7)
    resized = read(zipped(files), image_size=16).manifest
    assert resized.shape == (1, 16, 16)
    assert "10 of 10 images were resized to 16×16" in resized.warnings[0]


def test_a_photo_is_turned_upright_and_resized_as_the_manifest_says(read):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8))
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    expected = np.asarray(upright.resize((4, 4), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    np.testing.assert_array_equal(with_test_image(read, file.getvalue()), expected)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"0.png": picture(RED), "1.png": picture(RED)}, "not in folders that name their classes"),
        ({"train/0.png": picture(RED), "test/1.png": picture(RED)}, "not in folders that name their classes"),
        (folders("train/") | folders("extra/"), "'extra' beside 'train' is no split"),
        (folders("2023/") | folders("2024/"), "'blue', 'red' recur"),
        (folders("val/") | folders("test/"), "none for the train split"),
        (folders() | {"red/bad.png": b"text"}, "'red/bad.png' is not an image"),
        (folders() | {"red/cut.png": picture(RED, (99, 99))[:80]}, "'red/cut.png' cannot be read"),
        (folders() | {"red/f.tif": picture(0.5, mode="F", format="TIFF")}, "no fixed range"),
    ],
)
def test_faulty_folders_are_refused(refusal, files, cause):
    assert cause in refusal(zipped(files))
