import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from normlab.datasets import format as prepared_format
from normlab.datasets import writer
from normlab.datasets.digits import prepare_digits
from normlab.datasets.format import open_dataset
from normlab.datasets.labels import TEST, TRAIN, VAL, class_labels
from normlab.datasets.names import in_natural_order
from normlab.datasets.splits import split_samples
from tests.datasets.prepared import npz


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=12), st.integers(0, 2**32 - 1))
def test_held_out_splits_are_stratified_and_leave_every_class_in_train(others, seed):
    counts = np.array([40, *others])
    y = np.repeat(np.arange(len(counts)), counts)
    split = split_samples(class_labels([str(n) for n in range(len(counts))], y, None), seed).of_sample

    assert set(y[split == TRAIN]) == set(y)
    for held_out in (VAL, TEST):
        found = np.bincount(y[split == held_out], minlength=len(counts))
        assert abs(found.sum() - 0.15 * len(y)) <= 2
        assert np.abs(found - 0.15 * counts).max() < 2.5


def test_the_split_of_a_seed_never_changes():
    def held_out(seed):
        return np.flatnonzero(
            split_samples(class_labels(["a", "b"], np.arange(20) % 2, None), seed).of_sample
        ).tolist()

    assert held_out(0) == [1, 3, 8, 13, 14, 18]
    assert held_out(1) != held_out(0)


def test_every_row_lands_once_with_its_label_in_the_order_of_the_file(read, monkeypatch):
    monkeypatch.setattr(writer, "VALUES_IN_A_CHUNK", 7)
    dataset = read(npz(x=np.arange(100)[:, None], y=np.arange(100) % 3))

    splits = [dataset.train, dataset.val, dataset.test]
    assert [len(split) for split in splits] == [70, 15, 15]
    assert sorted(np.concatenate([split.x[:, 0] for split in splits])) == list(range(100))
    for split in splits:
        assert (np.diff(split.x[:, 0]) > 0).all()
        assert (split.y == split.x[:, 0] % 3).all()


def test_a_given_split_is_kept_and_a_missing_one_comes_from_train(read):
    x, y = np.arange(100)[:, None], np.arange(100) % 2
    dataset = read(npz(x_train=x, y_train=y, x_test=x[:8] + 1000, y_test=y[:8]))
    assert dataset.manifest.splits.model_dump() == {"train": 85, "val": 15, "test": 8}
    assert dataset.test.x[:, 0].tolist() == list(range(1000, 1008))


def test_rare_classes_stay_in_train_with_a_warning(read):
    dataset = read(npz(x=np.arange(41)[:, None], y=["common"] * 40 + ["rare"]))
    assert dataset.train.y.sum() == 1
    assert dataset.manifest.warnings == ["Scores say little of the classes that val or test lacks: 'rare'."]


@pytest.mark.parametrize(("y", "cause"), [([1, 1, 1], "only the class '1'"), ([0, 1, 1], "none for the val")])
def test_too_little_data_is_refused(refusal, y, cause):
    assert cause in refusal(npz(x=np.zeros((3, 1)), y=y))


def test_scaling_is_fitted_on_train_alone(read, monkeypatch):
    monkeypatch.setattr(writer, "VALUES_IN_A_CHUNK", 9)
    x, y = np.random.default_rng(0).normal(1e5, 1, (60, 3)).astype(np.float32), np.arange(60) % 2
    x[::4, 1], x[:, 2] = np.nan, 0.1
    dataset = read(npz(x_train=x, y_train=y, x_test=-x, y_test=y))

    train, scaling = dataset.train.x.astype(np.float64), dataset.manifest.scaling
    np.testing.assert_allclose(scaling.mean, np.nanmean(train, axis=0), rtol=1e-12)
    np.testing.assert_allclose(scaling.std, [*np.nanstd(train[:, :2], axis=0), 1], rtol=1e-9)
    assert [column.missing for column in dataset.manifest.columns] == [0, 30, 0]


def test_the_hash_follows_the_content(read):
    x, y = np.arange(40)[:, None], np.arange(40) % 2
    same = {read(npz(x=x, y=y)).manifest.content_hash, read(npz(X=x * 1.0, Y=y * 1.0)).manifest.content_hash}
    others = [read(npz(x=x + 1, y=y)), read(npz(x=x, y=y + 1)), read(npz(x=x, y=y), seed=1)]
    assert len(same) == 1
    assert len(same | {other.manifest.content_hash for other in others}) == 4


@pytest.mark.parametrize("resident", [0, 2**30])
def test_take_gathers_rows_whether_it_reads_or_maps(read, monkeypatch, resident):
    monkeypatch.setattr(prepared_format, "MAX_RESIDENT_BYTES", resident)
    train = read(npz(x=np.random.default_rng(0).random((40, 3, 5, 6)), y=np.arange(40) % 2)).train
    rows = np.array([27, 0, 3, 3])
    np.testing.assert_array_equal(train.take(rows), train.x[rows])
    assert train.take(rows).flags.writeable
    with pytest.raises(IndexError):
        train.take(np.array([28]))


def test_classes_are_ordered_as_people_would():
    names = ["-1", "0.5", "2", "10", "apple", "Banana", "img2", "img10"]
    assert in_natural_order(reversed(names)) == names


def test_regression_keeps_the_targets_in_their_units_and_spreads_them_over_the_splits(read):
    dataset = read(npz(x=np.arange(200)[:, None], y=np.arange(200) * 2.5), task="regression")
    manifest, train = dataset.manifest, dataset.train.y
    assert (manifest.facts().task, manifest.classes, train.dtype) == ("regression", [], np.float32)
    assert (manifest.target.mean, manifest.target.std) == pytest.approx((train.mean(), train.std()))
    for split in (dataset.val, dataset.test):
        assert (split.y == split.x[:, 0] * 2.5).all()
        assert np.bincount((split.y // 50).astype(int)).tolist() == [3] * 10


def test_digits(tmp_path):
    manifest = prepare_digits(tmp_path)
    facts = manifest.facts()
    assert (facts.shape, facts.features, facts.classes, facts.train_rows) == ((1, 8, 8), (1, 8, 8), 10, 1257)
    assert (facts.task, facts.class_names[0], facts.class_counts[0]) == ("classification", "0", 178)
    dataset, digits = open_dataset(tmp_path), load_digits()
    stored = [
        (image.tobytes(), label)
        for split in (dataset.train, dataset.val, dataset.test)
        for image, label in zip(split.x, split.y, strict=True)
    ]
    assert sorted(stored) == sorted(zip(map(bytes, digits.data.astype(np.uint8)), digits.target, strict=True))
