import numpy as np
import pytest

from normlab.datasets.new_data import encode
from normlab.errors import Invalid
from tests.datasets.prepared import npz, zipped

RANDOM = np.random.default_rng(0)
Y = np.arange(24) % 2 + 1
WALKS, TRAIN = RANDOM.normal(size=(2, 24, 2, 30)).cumsum(axis=3).round(3).astype(np.float32)
RAGGED = [walk[:, : 30 - n] for n, walk in enumerate(WALKS)]
PADDED = np.where(np.arange(30) < 30 - np.arange(24)[:, None, None], WALKS, np.nan)


def ts(signals, labels=Y, header="@classLabel true 1 2"):
    lines = (
        ":".join([*(",".join(map(str, channel)).replace("nan", "?") for channel in signal), str(label)])
        for signal, label in zip(signals, labels, strict=False)
    )
    return "\n".join(["# Walks", "@problemName Walks", header, "@data", *lines]).encode()


def tsv(signals, separator="\t"):
    rows = ([label, *signal[0]] for signal, label in zip(signals, Y, strict=True))
    return "\n".join(separator.join(map(str, row)) for row in rows).encode()


def test_ts_files_give_splits_and_are_padded(read):
    dataset = read(zipped({"W/W_TRAIN.ts": ts(TRAIN), "W/W_TEST.ts": ts(RAGGED), "W/W_TEST.arff": b""}))
    manifest = dataset.manifest
    assert (manifest.kind, manifest.shape, manifest.has_padding) == ("signal", (2, 30), True)
    np.testing.assert_array_equal(dataset.test.x, PADDED)
    assert [manifest.classes[each] for each in dataset.test.y] == list(map(str, Y))
    np.testing.assert_allclose(manifest.scaling.mean, np.nanmean(dataset.train.x, axis=(0, 2)), rtol=1e-5)


def test_a_gap_is_no_padding_and_a_target_is_a_quantity(read):
    signals = np.where(np.arange(30) == 3, np.nan, WALKS)
    manifest = read(ts(signals, header="@targetlabel true")).manifest
    assert (manifest.task, manifest.has_padding) == ("regression", False)


def test_time_stamps_are_skipped(read):
    lines = (f"(2007-01-01 00:00:00,{n}),(2007-01-01 00:01:00,0.5):{n % 2}" for n in range(20))
    dataset = read("\n".join(["@timeStamps True", "@classLabel true 0 1", "@data", *lines]))
    assert (dataset.train.x[:, 0, 1] == 0.5).all()


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (tsv, {}),
        (lambda x: tsv(x, ";").replace(b".", b","), {"kind": "signal", "label": "1"}),
        (
            lambda x: ",".join(["class", *map("t{}".format, range(30))]).encode() + b"\n" + tsv(x, ","),
            {"kind": "signal"},
        ),
    ],
    ids=["ucr", "decimal commas", "header"],
)
def test_a_table_has_a_signal_in_each_row(read, write, options):
    dataset = read(zipped({"W_TRAIN.tsv": write(TRAIN), "W_TEST.tsv": write(PADDED)}), **options)
    np.testing.assert_array_equal(dataset.test.x, PADDED[:, :1])
    assert dataset.manifest.classes == ["1", "2"]


def test_a_lone_table_of_the_archive_is_told_by_its_numbers(read, refusal):
    assert read(tsv(WALKS)).manifest.kind == "signal"
    assert read(tsv(WALKS), kind="table", label="1").manifest.kind == "table"
    assert "Set `kind` to signal or table" in refusal(tsv(RANDOM.normal(size=WALKS.shape)))


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "expected"),
    [
        ((3, 100), float, {}, ("signal", (3, 100))),
        ((128, 9), float, {}, ("signal", (9, 128))),
        ((1, 50), np.uint8, {}, ("signal", (1, 50))),
        ((28, 28), float, {}, ("image", (1, 28, 28))),
        ((20, 100), np.uint8, {}, ("image", (1, 20, 100))),
        ((12, 29), float, {"kind": "signal"}, ("signal", (12, 29))),
        ((40,), float, {"kind": "signal"}, ("signal", (1, 40))),
        ((3, 100), float, {"kind": "image"}, ("image", (1, 3, 100))),
    ],
)
def test_arrays_are_signals_or_images(read, shape, dtype, options, expected):
    manifest = read(npz(x=RANDOM.integers(0, 255, (24, *shape)).astype(dtype), y=Y), **options).manifest
    assert (manifest.kind, manifest.shape) == expected


def test_the_splits_of_arrays_may_differ_in_length(read):
    x = WALKS[:, :, :20].transpose(0, 2, 1)
    dataset = read(npz(x_train=TRAIN.transpose(0, 2, 1), y_train=Y, x_test=x, y_test=Y))
    np.testing.assert_array_equal(dataset.test.x, np.where(np.arange(30) < 20, WALKS, np.nan))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npz(x=np.ones((24, 12, 29)), y=Y), "Set `kind` to image or signal"),
        (npz(x=np.where(Y[:, None, None] == 2, np.nan, WALKS), y=Y), "x[1] has no values"),
        (ts([*WALKS[:5], WALKS[5, :1]]), "line 10 has 1 channel, not 2"),
        (ts(WALKS).replace(str(WALKS[2, 0, 4]).encode(), b"high"), "'high' in line 7"),
        (ts(WALKS, header="@classLabel false"), "@classLabel true"),
        (ts([]), "holds no signals"),
    ],
    ids=range(6),
)
def test_refusals(refusal, content, cause):
    assert cause in refusal(content)


def encoded(manifest, data):
    with encode(manifest, data) as chunks:
        [chunk] = chunks
        return chunk


def test_new_signals_come_in_any_form(read, tmp_path):
    manifest = read(ts(TRAIN)).manifest
    (tmp_path / "new.ts").write_bytes(ts(RAGGED))
    (tmp_path / "new.npz").write_bytes(npz(x=PADDED, y=Y))
    for data in (tmp_path / "new.ts", tmp_path / "new.npz", RAGGED, PADDED, PADDED.transpose(0, 2, 1)):
        np.testing.assert_array_equal(encoded(manifest, data).x, PADDED)
    np.testing.assert_array_equal(encoded(manifest, tmp_path / "new.ts").y, Y - 1)

    np.savetxt(tmp_path / "one.csv", WALKS[0].T, delimiter=",", header="left,right", comments="")
    np.testing.assert_array_equal(encoded(manifest, tmp_path / "one.csv").x, WALKS[:1])
    assert "far beyond" in encoded(manifest, WALKS[0] + 1000).notes[0].text
    with pytest.raises(Invalid, match="has 3 channels, not 2"):
        encoded(manifest, np.ones((4, 3, 30)))


def test_new_rows_may_lack_their_label(read, tmp_path):
    manifest = read(tsv(TRAIN)).manifest
    (tmp_path / "labelled").write_bytes(tsv(WALKS))
    np.savetxt(tmp_path / "bare", WALKS[:, 0])
    labelled, bare = (encoded(manifest, tmp_path / name) for name in ("labelled", "bare"))
    np.testing.assert_array_equal([labelled.x, bare.x], [WALKS[:, :1]] * 2)
    assert (labelled.y.tolist(), bare.y) == ((Y - 1).tolist(), None)
