"""New data goes through the encoder that the upload stored."""

import io
import json
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from normlab.datasets.format import Manifest
from normlab.datasets.new_data import encode
from normlab.datasets.options import ReadingOptions
from normlab.datasets.tables import table as table_module
from normlab.errors import Invalid
from tests.datasets.prepared import idx, npz, saved, workbook, zipped
from tests.datasets.test_formats import FORMATS
from tests.datasets.test_pixels import TWELVE_BITS, sketch
from tests.datasets.test_tables import CLEAN, OTHER_ROWS, table

NAMES = ["id", "pay", "share", "day", "town", "region", "label"]
ROWS = [
    [
        f"r{n}",
        [f"{n + 1}.100 €", f"({n},50 €)", " - ", "-999,0"][n % 4],
        f"{n}%",
        f"{1 + n % 28:02}/03/2024",
        ["Köln", "Bonn", f"rare{n}"][n % 3],
        ["NA", "EU", "EU"][n % 3],
        ["yes", "no", "YES.", "no", ""][n % 5],
    ]
    for n in range(60)
]
MESSY = table(";", NAMES, ROWS).encode("cp1252")
MESSY_OPTIONS = {"encoding": "cp1252", "ignore": ["id"], "missing": ["-999"], "categorical": ["region"]}
ROW = {"pay": "2.100 €", "share": "52%", "day": "02/03/2024", "town": "Köln", "region": "NA"}
ENCODED_ROW = [2100, 52, 61, 1, 1]

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (20, 6, 9, 3), np.uint8)
PHOTOS = {f"{'ab'[n % 2]}/{n}.png": saved(Image.fromarray(each)) for n, each in enumerate(PIXELS)}
AGES = "file,age\n" + "".join(f"{n},{n}.5 years\n" for n in range(20))
Y = np.arange(20) % 2

UPLOADS = {
    **{name: (content, {"label": "kind"}) for name, content in FORMATS.items()},
    "messy": (MESSY, MESSY_OPTIONS),
    "regression": (MESSY, {**MESSY_OPTIONS, "label": "pay", "task": "regression"}),
    "no header": (table(names=None), {"ignore": ["2"]}),
    "totals": ("Title\n" + CLEAN + "Total,1,,\n", {"label": "kind"}),
    "second sheet": (workbook(a=[NAMES, *ROWS[:9]], b=[NAMES, *ROWS]), {**MESSY_OPTIONS, "sheet": "b"}),
    "splits": (zipped({"train.csv": CLEAN, "test.csv": table(rows=OTHER_ROWS)}), {"label": "kind"}),
    "photos": (zipped(PHOTOS), {"image_size": 4, "fit": "crop"}),
    "listed photos": (zipped(PHOTOS | {"ages.csv": AGES}), {"task": "regression"}),
    "sketches": (zipped({f"{'ab'[n % 2]}/{n}.png": sketch(255 - n) for n in range(9)}), {}),
    "deep": (
        zipped({f"{n % 2}/{n}.png": saved(Image.fromarray(TWELVE_BITS[..., 0] + n)) for n in range(9)}),
        {},
    ),
    "array images": (npz(x=PIXELS[:, :3, :3], y=Y), {"channels": "last"}),
    "array rows": (npz(x=RANDOM.random((20, 3)), y=RANDOM.random(20)), {}),
    "idx": (zipped({"train-images-idx3-ubyte": idx(PIXELS[..., 0]), "train-labels-idx1-ubyte": idx(Y)}), {}),
}


class Result:
    def __init__(self, manifest, data, **options):
        # By way of JSON, as a checkpoint carries it.
        manifest = Manifest.model_validate_json(manifest.model_dump_json())
        with encode(manifest, data, ReadingOptions(**options)) as encoded:
            chunks = list(encoded)
        self.x = np.concatenate([chunk.x for chunk in chunks])
        self.y = np.concatenate([chunk.y for chunk in chunks]) if encoded.has_labels else None
        self.labelled = np.concatenate([chunk.labelled for chunk in chunks])
        self.carried = {
            name: [cell for chunk in chunks for cell in chunk.carried[name]] for name in encoded.carried
        }
        self.notes = [note for chunk in chunks for note in chunk.notes or ()]
        self.report, self.messages = encoded.report, " ".join(encoded.report.messages())
        assert len(self.x) == encoded.rows


@pytest.fixture
def file(tmp_path):
    def write(content, name="new"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def messy(read):
    return read(MESSY, **MESSY_OPTIONS).manifest


@pytest.mark.parametrize("name", UPLOADS)
def test_encoding_the_upload_again_gives_the_stored_arrays_exactly(read, file, name, monkeypatch):
    content, options = UPLOADS[name]
    dataset = read(content, **options)
    monkeypatch.setattr(table_module, "CELLS_IN_A_BATCH", 1)
    monkeypatch.setattr(table_module, "FEWEST_ROWS_IN_A_BATCH", 7)
    result = Result(dataset.manifest, file(content), encoding=options.get("encoding"))

    again = [
        (x.tobytes(), y.tobytes())
        for x, y in zip(result.x[result.labelled], result.y[result.labelled], strict=True)
    ]
    splits = [
        [(x.tobytes(), y.tobytes()) for x, y in zip(split.x, split.y, strict=True)]
        for split in (dataset.train, dataset.val, dataset.test)
    ]
    assert sorted(again) == sorted(sample for split in splits for sample in split)
    for split in splits:  # Each split keeps the order of the file.
        rest = iter(again)
        assert all(sample in rest for sample in split)
    assert (result.report.unreadable, result.report.unknown_labels) == ({}, None)


def test_every_row_comes_back_with_its_unused_columns(messy, file):
    result = Result(messy, file(MESSY), encoding="cp1252")
    assert result.carried == {"id": [row[0] for row in ROWS]}
    assert result.y[:5].tolist() == [1, 0, 1, 0, -1]


@pytest.mark.parametrize(
    "make",
    [
        lambda file: ROW,
        lambda file: [{name.upper(): value for name, value in reversed(ROW.items())}],
        lambda file: pd.DataFrame([ROW | {"pay": 2100.0, "day": pd.Timestamp("2024-03-02"), "label": pd.NA}]),
        lambda file: [list(ROW.values())],
        lambda file: file(table(";", list(ROW), [ROW.values()])),
        lambda file: file(table(",", list(ROW), [(ROW | {"pay": "2100.0", "town": "KÖLN"}).values()])),
        lambda file: file(json.dumps(ROW)),
        lambda file: file(workbook(rows=[list(ROW), list(ROW.values())])),
    ],
    ids=["dict", "other case and order", "DataFrame", "list", "CSV", "English CSV", "JSON", "workbook"],
)
def test_one_row_in_any_form_is_read_as_the_upload_was(messy, file, make):
    result = Result(messy, make(file))
    assert (result.x.tolist(), result.y, result.messages, result.notes) == ([ENCODED_ROW], None, "", [None])


def test_what_does_not_fit_is_counted(messy):
    odd = ROW | {"pay": "$5", "day": "soon", "town": "Paris", "label": "maybe"}
    result = Result(messy, [ROW | {"label": "No"}, odd, odd | {"town": None}])
    assert {name: tally.count for name, tally in result.report.unreadable.items()} == {"pay": 2, "day": 2}
    assert (
        "'town' has categories that the model does not know: 1 cell, such as 'Paris' in row 2"
        in result.messages
    )
    assert (result.y.tolist(), result.report.unknown_labels.count) == ([0, -1, -1], 2)


@pytest.mark.parametrize(
    ("change", "note", "refuses"),
    [
        ({"pay": "$5"}, "pay: $5 cannot be read as a number in €", True),
        ({"day": "soon", "town": "Paris"}, "day: soon cannot be read as a date", True),
        ({"share": "5200%"}, "share: 5200% is far beyond the dataset's values", True),
        ({"share": 0.52}, "share: 0.52 cannot be read as a number in %", True),
        (dict.fromkeys(ROW), "the row has no values", True),
        ({"share": "90%"}, "share: 90% is somewhat beyond", False),
        ({"town": "Paris"}, "town: Paris is unknown to the model, and counts as one of the rare", False),
    ],
)
def test_a_row_that_cannot_be_trusted_says_why(messy, change, note, refuses):
    clean, odd = Result(messy, [ROW, ROW | change]).notes
    assert (clean, odd.text[: len(note)], odd.refuses) == (None, note, refuses)


@pytest.mark.parametrize("has_ranges", [True, False], ids=["format 3", "format 2"])
def test_an_amount_in_another_unit_is_refused(read, has_ranges):
    manifest = read(table(names=["income", "label"], rows=[[0.5 + n / 4, n % 2] for n in range(60)])).manifest
    stored = manifest.model_dump(exclude={"scaling": set() if has_ranges else {"low", "high"}})
    notes = Result(Manifest(**stored), [{"income": value} for value in (8, 25, 45_000)]).notes
    assert [bool(note and note.refuses) for note in notes] == [False, False, True]


def test_per_cent_is_read_as_the_upload_showed_it(read, file):
    def uploaded(share):
        return read(workbook(rows=[["share", "label"], *([share(n), n % 2] for n in range(40))])).manifest

    assert Result(uploaded(lambda n: n / 50), {"share": "10%"}).x == np.float32(0.1)
    assert Result(uploaded(lambda n: n * 2.5), {"share": "10%"}).x == 10
    from_workbook = Result(uploaded(lambda n: f"{n * 2}%"), file(workbook(rows=[["share"], [0.25], [0.5]])))
    assert from_workbook.x.tolist() == [[25], [50]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_new_data_owes_nothing_to_the_encoding_of_the_upload(read, file, encoding):
    manifest = read(CLEAN.encode(encoding), label="kind", encoding=encoding, ignore=["1", "2"]).manifest
    for content in ('[{"home town": "Köln"}]', "home town\nKöln\n"):
        assert Result(manifest, file(content)).x.tolist() == [[0]]


def test_every_row_with_its_separators_comes_back(read, file):
    manifest = read(CLEAN, label="kind").manifest
    rows = [["length", "mass", "home town"], [1, 1000, "Köln"], [None] * 3, ["NA"] * 3, [2, 1000, "Köln"]]
    text = table(names=None, rows=rows, cell=lambda cell: cell or "") + "\n\n"
    for content in (text, workbook(rows=rows)):
        assert [note and note.refuses for note in Result(manifest, file(content)).notes] == [
            None,
            True,
            True,
            None,
        ]


def test_names_that_differ_in_case_and_an_index_survive_parquet(read, file, tmp_path):
    frame = pd.DataFrame({"X": RANDOM.random(40), "x": 5 + RANDOM.random(40), "label": np.arange(40) % 2})
    (folder := tmp_path / "year=[2024]*").mkdir()
    frame.iloc[RANDOM.permutation(40)[:30]].to_parquet(folder / "new.parquet")
    manifest = read((folder / "new.parquet").read_bytes()).manifest

    assert [column.name for column in manifest.columns] == ["X", "x"]
    for data in (frame, folder / "new.parquet", file(frame.to_csv(index=False)), frame.to_dict("records")):
        assert Result(manifest, data).x.mean(axis=0).astype(int).tolist() == [0, 5]


def test_a_missing_column_is_named(messy, file):
    without = {name: value for name, value in ROW.items() if name not in ("share", "town")}
    for data in (without, file(table(";", list(without), [without.values()]))):
        with pytest.raises(Invalid, match="lacks the columns 'share', 'town'"):
            Result(messy, data)


def test_a_table_of_one_column(read, file):
    manifest = read(CLEAN, label="kind", ignore=["1", "2"]).manifest
    assert Result(manifest, file("home town\nNew York\nNew York\nKöln\n")).x.tolist() == [[1], [1], [0]]


def test_an_array_for_a_table_holds_raw_values(read):
    manifest = read(CLEAN, label="kind", ignore=["home town"], missing=["-1"]).manifest
    np.testing.assert_array_equal(Result(manifest, np.array([[1.5, -1]])).x, [[1.5, np.nan]])
    with pytest.raises(Invalid, match="the model takes N×2"):
        Result(manifest, np.zeros((4, 3)))


def test_images_in_any_form(read, file, tmp_path):
    manifest = read(zipped(PHOTOS), image_size=4, fit="pad").manifest
    whole = Result(manifest, file(zipped(PHOTOS)))
    assert whole.carried["file"][:2] == ["a/0.png", "a/2.png"]
    zipfile.ZipFile(tmp_path / "new").extractall(folder := tmp_path / "folder")
    first = folder / "a" / "0.png"
    forms = [
        folder,
        folder / "a",
        first,
        [first, Image.new("L", (1, 1))],
        Image.open(first),
        PIXELS,
        PIXELS[0],
    ]
    for data in forms:
        np.testing.assert_array_equal(Result(manifest, data).x[0], whole.x[0])
    assert (Result(manifest, first).carried, Result(manifest, folder / "a").y) == ({"file": ["0.png"]}, None)


def test_the_wrong_kind_of_data_says_what_the_model_takes(read, messy, file):
    with pytest.raises(Invalid, match="takes images, not a table"):
        Result(read(zipped(PHOTOS)).manifest, file(CLEAN))
    with pytest.raises(Invalid, match="with the columns 'pay', 'share'"):
        Result(messy, file(PHOTOS["a/0.png"]))


def as_stored_by_0_1_0(manifest):
    fields = json.loads(manifest.model_dump_json(exclude={"task", "target", "reading"}))
    fields["columns"] = [
        {key: each[key] for key in ("name", "type", "categories", "missing")} for each in fields["columns"]
    ]
    fields["image"] = fields["image"] and {key: fields["image"][key] for key in ("size", "mode", "resize")}
    return Manifest.model_validate(fields | {"format_version": 1})


def test_a_manifest_of_0_1_0_works_and_says_where_it_falls_short(read, messy):
    result = Result(as_stored_by_0_1_0(messy), ROW | {"pay": "$2,100.00", "day": "-999"}, missing=["-999"])
    np.testing.assert_array_equal(result.x, [[2100, 52, np.nan, 1, 1]])
    assert "stored by normlab 0.1.0" in result.messages
    result = Result(as_stored_by_0_1_0(read(zipped(PHOTOS)).manifest), Image.open(io.BytesIO(sketch(0))))
    assert (result.x.max(), "transparency, which is disregarded" in result.messages) == (0, True)


def test_memory_does_not_grow_with_the_rows(read, file, monkeypatch):
    manifest = read(CLEAN, label="kind").manifest
    monkeypatch.setattr(table_module, "CELLS_IN_A_BATCH", 2000)
    peaks = []
    for rows in (10, 1500, 8000):
        path = file("id,length,mass,home town\n" + "".join(f"row{n},{n}.5,{n},Köln\n" for n in range(rows)))
        tracemalloc.start()
        with encode(manifest, path) as encoded:
            assert sum(len(chunk.x) for chunk in encoded) == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
