import gzip

import numpy as np
import pytest

from normlab.datasets import export, text
from normlab.datasets import format as prepared_format
from normlab.datasets.format import SPLITS
from tests.datasets.prepared import picture, zipped

PROSE = "".join(
    f"Zoë wrote {'a very ' * (n % 7)}long line, and {'she' * (n % 3)} slept.\n" for n in range(200)
)


def parts(dataset):
    return [b"".join(export.exported(dataset.manifest, getattr(dataset, name))).decode() for name in SPLITS]


@pytest.mark.parametrize("block", [7, 1000, text.BLOCK])
def test_the_splits_are_consecutive_stretches(read, monkeypatch, block):
    monkeypatch.setattr(text, "BLOCK", block)
    dataset = read(PROSE, task="text", shares="70/20/10")
    assert "".join(parts(dataset)) == PROSE
    assert (len(dataset.val), len(dataset.test)) == (round(0.2 * len(PROSE)), round(0.1 * len(PROSE)))
    assert dataset.manifest.classes == sorted(set(PROSE))
    assert dataset.manifest.class_counts["ë"] == 200
    assert dataset.train.x.dtype == np.uint8


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (PROSE.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (PROSE.replace("ë", "e\u0308").encode(), {}),
        (PROSE.encode("utf-16"), {"encoding": "utf-16"}),
        (gzip.compress(PROSE.encode()), {}),
    ],
    ids=["windows", "decomposed", "utf-16", "gzip"],
)
def test_a_text_saved_otherwise_is_the_same(read, content, options):
    assert "".join(parts(read(content, task="text", **options))) == PROSE


def test_many_characters_and_markup_survive(read, monkeypatch):
    content = "<?xml " + "".join(map(chr, range(0x4E00, 0x5200))) * 3 + "🙂"
    dataset = read(content, task="text")
    assert "".join(parts(dataset)) == content
    assert "train lacks: '🙂'" in dataset.manifest.warnings[0]
    monkeypatch.setattr(prepared_format, "MAX_RESIDENT_BYTES", 0)
    np.testing.assert_array_equal(dataset.train.stretches(np.array([300]), 9), [dataset.train.x[300:309]])


def test_files_are_joined_in_order_without_pictures_and_copies(read):
    files = {"10.txt": b"last", "2.txt": PROSE.encode(), "3.md": PROSE.encode(), "a.png": picture("red")}
    dataset = read(zipped(files | {"tests/x.py": b"pass\n"}), task="text")
    assert "".join(parts(dataset)) == f"{PROSE}last\npass\n"
    assert "'a.png'" in dataset.manifest.warnings[0]
    assert "'3.md'" in dataset.manifest.warnings[1]


def test_the_names_of_files_give_splits(read):
    dataset = read(zipped({"train.txt": PROSE.encode(), "test.txt": PROSE.upper().encode()}), task="text")
    train, val, test = parts(dataset)
    assert (train + val, test) == (PROSE, PROSE.upper())


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (PROSE, {"task": None}, "set `task` to text"),
        ("too short", {}, "needs at least 1,000"),
        (PROSE.encode("cp1252"), {}, "set `encoding`"),
        (PROSE.encode("utf-16-le"), {}, "set `encoding`"),
        (zipped({"a.txt": PROSE.encode(), "b.txt": PROSE.encode("cp1252")}), {}, "In 'b.txt'"),
        (zipped({"a.png": picture("red")}), {}, "holds no text"),
        (b"%PDF-1.7" + PROSE.encode(), {}, "a PDF"),
        (PROSE, {"horizon": 3}, "`horizon` needs `task` set to forecast"),
    ],
    ids=range(8),
)
def test_refusals(refusal, content, options, cause):
    assert cause in refusal(content, **{"task": "text", **options})
