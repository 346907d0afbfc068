import gzip
import io
from pathlib import Path

import numpy as np
import pytest

from normlab.datasets.format import ImageFormat
from tests.datasets.prepared import idx, npz, zipped

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 3, 6, 5), np.uint8)
Y = np.arange(20) % 2


def as_test_split(read, x, y=Y, **options):
    return read(npz(x_train=x[:, ::-1], y_train=y, x_test=x, y_test=y), **options)


@pytest.mark.parametrize(
    "saved",
    [IMAGES, IMAGES.transpose(0, 2, 3, 1), np.asfortranarray(IMAGES)],
    ids=["first", "last", "fortran"],
)
def test_images_become_channels_first_bytes(read, saved):
    dataset = as_test_split(read, saved)
    assert dataset.test.x.dtype == np.uint8
    np.testing.assert_array_equal(dataset.test.x, IMAGES)
    assert dataset.manifest.image == ImageFormat(size=(6, 5), mode="RGB", resize=None)
    np.testing.assert_allclose(dataset.manifest.scaling.std, dataset.train.x.std(axis=(0, 2, 3)))


def test_images_without_channels_get_one_and_keep_their_units(read):
    dataset = as_test_split(read, (IMAGES[:, 0] * -100.0).astype(">f8"))
    assert dataset.test.x.dtype == np.float32
    np.testing.assert_array_equal(dataset.test.x, IMAGES[:, :1] * -100.0)


def test_an_ambiguous_layout_asks_for_channels(read, refusal):
    x = IMAGES[:, :, :, :3]
    assert "Set `channels`" in refusal(npz(x=x, y=Y))
    assert as_test_split(read, x, channels="last").manifest.shape == (3, 3, 6)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (Y * 8 + 2, ["2", "10"]),
        (Y[:, None] * 1.0, ["0", "1"]),
        (Y == 1, ["0", "1"]),
        (np.eye(2)[Y], ["0", "1"]),
        (np.array(["cat", "Dog"])[Y], ["cat", "Dog"]),
        (np.array([b"cat", b"dog"])[Y], ["cat", "dog"]),
    ],
)
def test_labels_in_their_usual_forms(read, y, classes):
    dataset = as_test_split(read, IMAGES, y)
    assert dataset.manifest.classes == classes
    assert dataset.test.y.tolist() == Y.tolist()


def test_other_spellings_of_the_names_and_unused_arrays(read):
    dataset = read(npz(train_images=IMAGES, train_labels=Y, X_valid=~IMAGES[:4], Y_valid=Y[:4], notes=Y))
    assert dataset.manifest.splits.val == 4
    assert dataset.manifest.warnings == ["These arrays were not used: 'notes'."]


def with_value(value):
    x = IMAGES.astype(np.float64)
    x[13, 0, 0, 0] = value
    return x


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": IMAGES, "b": Y}, "among 'a', 'b'. Name the arrays x and y"),
        ({"x": IMAGES, "y": Y, "x_test": IMAGES}, "no pair of arrays for test"),
        ({"x": IMAGES, "y": Y, "x_train": IMAGES}, "x and x_train mean the same"),
        ({"x": IMAGES, "y": Y[1:]}, "x has 20 rows, but y has 19"),
        ({"x": IMAGES, "y": Y, "x_val": IMAGES[..., 1:], "y_val": Y}, "A sample of x_val is (3, 6, 4)"),
        ({"x": IMAGES, "y": np.where(Y, 1, np.nan)}, "none missing"),
        ({"x": IMAGES, "y": Y * 1e300}, "numbers within float32"),
        ({"x": IMAGES, "y": np.ones((20, 2))}, "one class, or one-hot"),
        ({"x": np.zeros((50, 1)), "y": np.arange(50).astype(str)}, "identifiers or measurements"),
        ({"x": IMAGES.astype(str), "y": Y}, "must be real numbers"),
        ({"x": Y, "y": Y}, "Use N×features"),
        ({"x": IMAGES[:0], "y": Y[:0]}, "holds no rows"),
        ({"x": with_value(np.nan), "y": Y}, "x[13] holds"),
        ({"x": with_value(1e300), "y": Y}, "x[13] holds"),
    ],
)
def test_faulty_arrays_are_refused(refusal, arrays, cause):
    assert cause in refusal(npz(**arrays))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickled_array_is_never_loaded(refusal, tmp_path):
    assert "y holds pickled" in refusal(npz(x=IMAGES, y=np.array([Touches(tmp_path / "loaded")] * 20)))
    assert not (tmp_path / "loaded").exists()


def test_an_array_shorter_than_its_header_says(refusal):
    array = io.BytesIO()
    np.save(array, IMAGES)
    assert "promises 1,800 bytes, not 1,799" in refusal(zipped({"x.npy": array.getvalue()[:-1]}))


def test_idx_files_packed_or_not(read):
    files = {
        "raw/train-images-idx3-ubyte.gz": gzip.compress(idx(IMAGES[:, 0])),
        "raw/train-images-idx3-ubyte": idx(IMAGES[:, 0]),
        "raw/train-labels.idx1-ubyte": idx(Y),
        "raw/t10k-images-idx3-ubyte.gz": gzip.compress(idx(IMAGES[:6, 1])),
        "raw/t10k-labels-idx1-ubyte.gz": gzip.compress(idx(1 - Y[:6])),
        "README": b"",
    }
    dataset = read(zipped(files))
    assert dataset.manifest.splits.model_dump() == {"train": 17, "val": 3, "test": 6}
    np.testing.assert_array_equal(dataset.test.x, IMAGES[:6, 1:2])
    assert dataset.test.y.tolist() == [1, 0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({}, "needs one IDX file of images and one of labels"),
        ({"train-labels-idx1-ubyte": idx(Y)[:-1]}, "is damaged"),
        ({"train-labels-idx1-ubyte": b"<html>"}, "does not begin as an IDX file"),
        ({"train-labels-idx1-ubyte.gz": gzip.compress(idx(Y))[:-9]}, "damaged or incomplete"),
    ],
)
def test_faulty_idx_files_are_refused(refusal, labels, cause):
    assert cause in refusal(zipped({"train-images-idx3-ubyte": idx(IMAGES[:, 0]), **labels}))


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (np.arange(60) % 2 / 3, "regression"),
        (np.arange(60), "regression"),
        (np.arange(60) % 25 * 3, "regression"),
        (np.arange(60) % 25, "classification"),
    ],
)
def test_the_default_task(read, y, task):
    manifest = read(npz(x=np.arange(60)[:, None] % 7, y=y)).manifest
    assert manifest.task == task
