import gzip
import io
import stat
import tarfile
import zipfile

import duckdb
import numpy as np
import pytest

from normlab.datasets.options import DatasetOptions
from normlab.datasets.prepare import prepare_file
from normlab.errors import Invalid, TooLarge
from normlab.limits import Limits
from tests.datasets.prepared import idx, npz, picture, png, workbook, zipped

IMAGES = {f"{label}/{n}.png": picture((n, 0, 0), (99, 99)) for label in "ab" for n in range(4)}


def png_header(side):
    """With hardly any pixels behind it, so that decoding it would be another error."""
    return png((side, side), bits=8, colour_type=0, lines=[b""])


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "/out.png", "..\\out.png", "C:\\out.png"])
def test_an_entry_that_escapes_its_folder(refusal, name):
    assert "points outside its folder" in refusal(zipped(IMAGES | {name: b""}))


def test_a_link(refusal):
    link = zipfile.ZipInfo("a/link.png")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert "is a link" in refusal(zipped(IMAGES | {link: b"0.png"}))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no rows"),
        (zipped({}), "holds no files"),
        (zipped({"a.csv": b"", "b.csv": b""}), "unclear which of 'a.csv', 'b.csv' is the train split"),
        (zipped({"xl/workbook.xml": b""}), "no workbook that can be read"),
        (zipped(IMAGES)[:-30], "damaged or incomplete"),
        (tarred(), "tar archive"),
        (picture(0), "a single image"),
        (idx(np.zeros(3)), "a single IDX file"),
        (b"\x80\x04\x95", "a pickle"),
        (b"\n<!DOCTYPE html>\n<html><body>a,b</body></html>", "This is a web page (HTML)"),
        (zipped({"data.csv": b"<html lang=en>"}), "This is a web page (HTML)"),
        (b"%PDF-1.7\n%\xe2\xe3", "This is a PDF document. Give a table (CSV"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "a Git LFS pointer"),
        (zipped({"word/document.xml": b""}), "a Word or PowerPoint document"),
        (b'{"size": {"0": 1}, "label": {"0": "a"}}', "This is one object"),
        (b'// exported today\n[{"size": 1}]', "JSON under a line that is not JSON"),
        (b"[[1, 2], [3, 4]]", "JSON must be records"),
        (b'{"size": 1, "label": "a"}\n{"size": ', "The table cannot be read"),
        (b"PAR1 and no more", "The table cannot be read"),
        (bytes(range(256)), "not text in UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_of_other_kinds(refusal, content, cause):
    assert cause in refusal(content)


def parquet(tmp_path):
    duckdb.sql("SELECT 0 AS a, i % 2 AS label FROM range(50000) t(i)").write_parquet(str(tmp_path / "source"))
    return (tmp_path / "source").read_bytes()


@pytest.mark.parametrize(
    "make",
    [
        lambda _: zipped({"table.csv": bytes(200_000)}),
        lambda _: gzip.compress(bytes(200_000)),
        lambda _: zipped({"train-images-idx3-ubyte.gz": gzip.compress(bytes(200_000))}),
        lambda _: zipped(IMAGES),
        parquet,
    ],
    ids=["zip", "gzip", "gzip in a zip", "decoded images", "parquet"],
)
def test_the_unpacked_size_is_limited(tmp_path, make):
    (tmp_path / "source").write_bytes(make(tmp_path))
    with pytest.raises(TooLarge, match=r"100,000 \(NORMLAB_MAX_UNPACKED_BYTES\)"):
        prepare_file(tmp_path / "source", tmp_path / "out", limits=Limits(max_unpacked_bytes=100_000))
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("content", "limit", "cause"),
    [
        (zipped(IMAGES), {"max_archive_entries": 7}, r"has 8 entries.* 7 \(NORMLAB_MAX_ARCHIVE_ENTRIES"),
        (zipped(IMAGES), {"max_image_pixels": 9800}, r"'a/0.png'.* 9,801 pixels.*NORMLAB_MAX_IMAGE_PIXELS"),
        (zipped(IMAGES | {"a/9.png": png_header(13_000)}), {}, "'a/9.png'.* 169,000,000 pixels"),
        (zipped(IMAGES | {"a/9.png": png_header(20_000)}), {}, "'a/9.png' has too many pixels"),
        (workbook(far={"A1": 1, "XFD1048576": 2}), {}, "17,179,869,184 cells.*NORMLAB_MAX_SHEET_CELLS"),
    ],
    ids=["entries", "pixels", "large image", "larger image", "sparse sheet"],
)
def test_limits_refuse_before_anything_is_decoded(tmp_path, content, limit, cause):
    (tmp_path / "source").write_bytes(content)
    with pytest.raises(TooLarge, match=cause):
        prepare_file(tmp_path / "source", tmp_path / "out", limits=Limits(**limit))


def test_the_entries_of_a_zip64_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP_FILECOUNT_LIMIT", 2)
    (tmp_path / "source").write_bytes(zipped(IMAGES))
    with pytest.raises(TooLarge, match="has 8 entries"):
        prepare_file(tmp_path / "source", tmp_path / "out", limits=Limits(max_archive_entries=7))


@pytest.mark.parametrize(
    "content",
    [npz(x=np.ones((8, 2, 2), np.uint8), y=np.arange(8) % 2), zipped(IMAGES)],
    ids=["arrays", "images"],
)
def test_a_damaged_byte_never_crashes_the_reader(tmp_path, content):
    random, refused = np.random.default_rng(0), 0
    for attempt in range(80):
        damaged = bytearray(content)
        damaged[random.integers(4, len(content))] ^= random.integers(1, 256)
        (tmp_path / "source").write_bytes(damaged)
        try:
            prepare_file(tmp_path / "source", tmp_path / str(attempt), DatasetOptions(image_size=2))
        except (Invalid, TooLarge):
            refused += 1
    assert refused > 25
