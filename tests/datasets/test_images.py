import io
import itertools
import unicodedata

import numpy as np
import pytest
from PIL import ExifTags, Image

from normlab.datasets.format import ImageFormat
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
    assert dataset.manifest.image == ImageFormat(
        size=(4, 4), mode="RGB", resize="bilinear", fit="pad", background=255, square_fit="pad"
    )
    [warning] = dataset.manifest.warnings
    assert warning.startswith("10 of 10 images are constant")
    assert dataset.train.x[:, :, 0, 0].tolist() == [list((BLUE, RED)[y]) for y in dataset.train.y]


def test_wrapping_folders_system_files_and_the_order_of_entries_change_nothing(read):
    system_files = [
        "__MACOSX/my/red/._0.png",
        "my/red/._0.png",
        "my/.DS_Store",
        "my/data/red/Thumbs.db",
        "my/data/",
    ]
    messy = dict(reversed(folders("my/data/").items())) | dict.fromkeys(system_files, b"")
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


def nested(layout, *levels):
    """Red and blue pictures, in folders that `layout` makes of their colour and a name of each level."""
    return {
        f"{layout.format(name, *others)}/{n}.png": picture((*colour[:1], 50 * number + n, *colour[2:]))
        for name, colour in (("red", RED), ("blue", BLUE))
        for number, others in enumerate(itertools.product(*levels))
        for n in range(5)
    }


@pytest.mark.parametrize("layout", ["{0}/{1}", "{1}/{0}", "photos/{0}/{1}/raw", "train/{1}/{0}"])
@pytest.mark.parametrize(
    "batches", [("2023", "2024"), ("2023-05-01", "20240101_lab"), ("Batch 1", "batch_2")]
)
def test_folders_of_years_and_batches_are_no_classes(read, layout, batches):
    assert read(zipped(nested(layout, batches))).manifest.class_counts == {"blue": 10, "red": 10}


@pytest.mark.parametrize("layout", ["{0}/{1}/{2}", "{1}/{0}/{2}", "{1}/{2}/{0}", "{2}/{1}/{0}"])
def test_splits_may_lie_inside_the_classes_or_the_years(read, layout):
    manifest = read(zipped(nested(layout, ("train", "test"), ("2023", "2024")))).manifest
    assert (manifest.classes, manifest.splits.test) == (["blue", "red"], 20)


def test_the_label_picks_a_level_of_folders(read, refusal):
    files = zipped(nested("{1}/{0}", ("indoor", "outdoor")))
    assert "Set `label` to their level" in refusal(files)
    assert [read(files, label=level).manifest.classes[0] for level in "12"] == ["indoor", "blue"]


def test_what_is_left_out_is_named(read):
    manifest = read(zipped(folders("a/") | {"a/cover.png": picture(RED), "a/red/x.heic": b""})).manifest
    assert manifest.class_counts == {"blue": 5, "red": 5}
    assert ["'a/cover.png'" in manifest.warnings[0], "'a/red/x.heic'" in manifest.warnings[1]] == [True, True]


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (picture(RED, (31, 31), format="BMP"), RED),
        (picture((*BLUE, 255), mode="RGBA"), BLUE),
        (picture(BLUE, mode="P", format="GIF"), BLUE),
        (picture((0, 255, 255, 0), mode="CMYK", format="TIFF"), RED),
        (picture(77, mode="L", format="JPEG"), (77, 77, 77)),
    ],
    ids=["size", "alpha", "palette", "cmyk", "grey"],
)
def test_mixed_sizes_and_modes(read, content, colour):
    assert with_test_image(read, content).transpose(1, 2, 0).tolist() == [[list(colour)] * 4] * 4


def test_grey_images_keep_one_channel_and_their_size(read):
    files = {f"{label}/{n}.png": picture(n, (7, 3), "L") for label in "ab" for n in range(5)}
    assert read(zipped(files)).manifest.shape == (1, 3, 7)
    resized = read(zipped(files), image_size=16).manifest
    assert resized.shape == (1, 16, 16)
    assert "10 of 10 images were resized to 16×16" in resized.decisions[0]


def test_a_photo_is_turned_upright_and_resized_as_the_manifest_says(read):
    upright = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8))
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(file, "PNG", exif=exif)
    expected = np.asarray(upright.resize((4, 4), Image.Resampling.BILINEAR)).transpose(2, 0, 1)
    np.testing.assert_array_equal(with_test_image(read, file.getvalue(), fit="stretch"), expected)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"0.png": picture(RED), "1.png": picture(RED)}, "not in folders that name their classes"),
        ({"train/0.png": picture(RED), "test/1.png": picture(RED)}, "not in folders that name their classes"),
        (folders("train/") | folders("extra/"), "'extra' beside 'train' is no split"),
        (folders("indoor/") | folders("outdoor/"), "'blue', 'red' recur inside 'indoor', 'outdoor'"),
        (folders("val/") | folders("test/"), "none for the train split"),
        (folders() | {"red/bad.png": b"text"}, "'red/bad.png' is not an image"),
        (folders() | {"red/cut.png": picture(RED, (99, 99))[:80]}, "'red/cut.png' cannot be read"),
        (folders() | {"red/f.tif": picture(0.5, mode="F", format="TIFF")}, "no fixed range"),
    ],
)
def test_faulty_folders_are_refused(refusal, files, cause):
    assert cause in refusal(zipped(files))


@pytest.mark.parametrize("layout", [folders("images/"), folders("train/") | folders("test/")])
def test_a_stray_picture_or_array_beside_the_dataset_is_named(read, layout):
    manifest = read(zipped(layout | {"docs/overview.png": picture(RED), "mean.npy": b""})).manifest
    assert manifest.classes == ["blue", "red"]
    assert ["'docs/overview.png'" in manifest.warnings[0], "'mean.npy'" in manifest.warnings[1]] == [
        True,
        True,
    ]


def test_a_class_with_subfolders_is_not_taken_for_the_dataset(read):
    assert read(
        zipped(folders("cat/") | {f"dog/{n}.png": picture(RED) for n in range(4)})
    ).manifest.classes == ["cat", "dog"]


def test_a_class_spelled_otherwise_in_another_split_is_the_same(read):
    assert read(zipped(folders("train/") | folders("test/", 2, ("Red", "BLUE")))).manifest.classes == [
        "blue",
        "red",
    ]
    assert read(zipped(folders(classes=("AA", "Aa")))).manifest.classes == ["AA", "Aa"]


@pytest.mark.parametrize(
    ("encoding", "name"), [("utf-8", "Äpfel猫"), ("utf-8", "cafe\u0301"), ("cp437", "Äpfel")]
)
def test_names_in_a_zip_that_does_not_declare_their_encoding(read, encoding, name):
    placeholder = "#" * len(name.encode(encoding))
    content = zipped(folders(classes=("a", placeholder))).replace(placeholder.encode(), name.encode(encoding))
    assert read(content).manifest.classes == ["a", unicodedata.normalize("NFC", name)]


def numbered(folder, numbers):
    return {f"{folder}/{n:03}.png": picture(n, mode="L") for n in numbers}


def listing(header, cell, numbers=range(20)):
    return "\n".join([header, *(cell(n) for n in numbers)])


def shades_and_labels(dataset):
    splits = (dataset.train, dataset.val, dataset.test)
    return sorted(
        (int(x[0, 0, 0]), y) for split in splits for x, y in zip(split.x, split.y.tolist(), strict=True)
    )


@pytest.mark.parametrize(
    "name", ["{:03}.png", "{:03}", "{}", "images/{:03}.PNG", "C:\\data\\images\\{:03}.png"]
)
def test_labels_from_a_table(read, name):
    table = listing("kind,image", lambda n: f"{n % 2},{name.format(n)}")
    dataset = read(zipped(numbered("images", range(20)) | {"labels.csv": table}))
    assert (dataset.manifest.label, shades_and_labels(dataset)) == ("kind", [(n, n % 2) for n in range(20)])


def test_a_competition(read, refusal):
    files = numbered("train_images", range(20)) | numbered("test_images", range(15, 25))
    assert "not in folders that name their classes" in refusal(zipped(files))
    files["train.csv"] = listing("id,age,breed", lambda n: f"{n:03},{n / 4},{'ab'[n % 2]}", [*range(20), 77])
    files["test.csv"] = listing("id,colour", lambda n: f"{n:03},x", range(15, 25))
    files["sample_submission.csv"] = listing("id,breed", lambda n: f"{n:03},a", range(15, 25))
    assert "set `label` to one of 'age', 'breed'" in refusal(zipped(files))

    dataset = read(zipped(files), label="breed")
    assert shades_and_labels(dataset) == [(n, n % 2) for n in range(20)]
    warnings = " ".join(dataset.manifest.warnings)
    assert all(
        name in warnings for name in ("'077'", "'age'", "test.csv", "test_images/015.png", "submission")
    )
    ages = read(zipped(files), label="age", task="regression")
    assert shades_and_labels(ages) == [(n, n / 4) for n in range(20)]


def test_a_table_gives_splits_by_its_name_or_in_a_column(read):
    images = numbered("all", range(20))
    by_name = {
        "train.csv": listing("file,label", lambda n: f"{n},{n % 2}", range(16)),
        "test.csv": listing("file,label", lambda n: f"{n},{n % 2}", range(16, 20)),
    }
    by_column = {
        "all.csv": listing("file,kind,split", lambda n: f"{n},{n % 2},{'test' if n > 15 else 'train'}")
    }
    for tables in (by_name, by_column):
        assert read(zipped(images | tables)).test.x[:, 0, 0, 0].tolist() == [16, 17, 18, 19]


def test_a_rows_label_tells_images_of_one_name_apart(read):
    images = {f"{'ab'[n % 2]}/{n // 2}.png": picture(n, mode="L") for n in range(20)}
    table = listing("file,label", lambda n: f"{n // 2}.png,{'ab'[n % 2]}")
    assert shades_and_labels(read(zipped(images | {"l.csv": table}))) == [(n, n % 2) for n in range(20)]


def test_a_table_that_is_unclear_is_refused(refusal):
    table = listing("file,label", lambda n: f"{n:03}.png,{n % 2}")
    assert "has two labels" in refusal(zipped(numbered("a", range(20)) | {"l.csv": table + "\n003.png,0"}))
    twice = numbered("a", range(20)) | numbered("b", range(20))
    assert "could be any of 'a/000.png', 'b/000.png'" in refusal(zipped(twice | {"l.csv": table}))
