"""Tables in other formats than text, and several tables in one upload."""

import io
import json
from datetime import date, datetime, time

import pandas as pd
import pytest

from tests.datasets.prepared import npz, picture, stored, workbook, zipped
from tests.datasets.test_tables import CLEAN, NAMES, OTHER_ROWS, ROWS, all_rows, table

TYPED = [
    [float(length), int(mass) if mass else None, town or None, kind] for length, mass, town, kind in ROWS
]
RECORDS = [
    {name: value for name, value in zip(NAMES, row, strict=True) if value is not None} for row in TYPED
]
ARFF = (
    "% Notes, 2, by hand\n@RELATION 'my data'\n\n@attribute length REAL\n@attribute mass integer % grams\n"
    "@attribute 'home town' string\n@attribute kind {aaa, bbb}\n@data\n"
)


def parquet(frame):
    frame.to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


FORMATS = {
    "workbook": workbook(data=[NAMES, *TYPED]),
    "workbook of text": workbook(data=[NAMES, *ROWS]),
    "offset table": workbook(data=[[], [None, *NAMES], *([None, *row] for row in TYPED)]),
    "JSON Lines": "\n".join(map(json.dumps, RECORDS)),
    "JSON array": "\ufeff" + json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "Parquet": parquet(pd.DataFrame(TYPED, columns=NAMES)),
    "ARFF": ARFF + "".join(f"{a}, {b or '?'},{repr(c) if c else '?'},{d}\n%\n" for a, b, c, d in ROWS),
    "sparse ARFF": ARFF
    + "".join(
        f"{{0 {a}, 1 {b or '?'}, 2 {json.dumps(c or '?', ensure_ascii=False)}{', 3 bbb' * (d == 'bbb')}}}\n"
        for a, b, c, d in ROWS
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_clean_table(read, name):
    dataset = read(FORMATS[name], label="kind")
    assert (stored(dataset), dataset.manifest.warnings) == (stored(read(CLEAN, label="kind")), [])


def test_the_first_sheet_with_data_is_read_and_the_others_are_named(read, refusal):
    content = workbook(
        empty=[], notes=[["Read me"], ["Source", "here"]], old=[NAMES, *TYPED[:10]], New=[NAMES, *TYPED]
    )
    manifest = read(content, label="kind").manifest
    assert sum(manifest.class_counts.values()) == 10
    assert "The sheet 'old' was read, and not 'empty', 'notes', 'New'" in manifest.warnings[0]
    for sheet in ("new", "4"):
        assert stored(read(content, label="kind", sheet=sheet)) == stored(read(CLEAN, label="kind"))
    assert "There are 'empty', 'notes', 'old', 'New'" in refusal(content, sheet="newer")


def test_a_workbook_names_its_own_rows(refusal):
    rows = [[], [], NAMES, *TYPED, ["oops", 1, "Köln", "aaa"]]
    assert "'oops' in row 24 of 'length'" in refusal(workbook(data=rows), label="kind")


def test_typed_cells_do_not_depend_on_the_decimal_mark_of_text(read):
    rows = [
        [
            n + 0.125,
            f"{n},50 zł",
            datetime.combine(date(2024, 1, 1 + n), time(6)),
            time(n, 30),
            n % 3 == 0,
            "ab"[n % 2],
        ]
        for n in range(20)
    ]
    dataset = read(workbook(data=[["length", "price", "day", "hour", "sold", "label"], *rows]))
    assert all_rows(dataset)[3].tolist() == [3.125, 3.5, 3.25, 3.5, 1]
    assert dataset.manifest.columns[2].origin == date(2024, 1, 1)


def test_declared_types_are_believed(read):
    frame = pd.DataFrame({"zip": ["01234", "99501", "10001", "10001"] * 5, "label": [0, 1] * 10})
    frame["when"] = pd.date_range("2024-01-01", periods=20, freq="12h", tz="Asia/Tokyo")
    code, when = read(parquet(frame)).manifest.columns
    assert (code.categories, when.origin) == (["01234", "10001", "99501"], date(2023, 1, 1))
    arff = "@relation a\n@attribute doors {2,4}\n@attribute sold {y,n}\n@data\n" + "2,y\n4,y\n2,n\n" * 7
    assert read(arff).manifest.columns[0].categories == ["2", "4"]


def test_json_objects_become_columns_and_lists_must_be_ignored(read, refusal):
    content = json.dumps([{"size": {"cm": n}, "tags": [n], "label": n % 2} for n in range(20)])
    assert "'tags' are lists" in refusal(content)
    assert [column.name for column in read(content, ignore=["tags"]).manifest.columns] == ["size.cm"]


HELD_OUT = table(rows=OTHER_ROWS[:6])


@pytest.mark.parametrize(
    ("files", "sizes"),
    [
        (
            {"test_set/adult.data": CLEAN, "test_set/adult.test": "|1x3 Cross validator\n" + HELD_OUT},
            (17, 3, 6),
        ),
        (
            {"trainData.csv": CLEAN, "Valid.csv": HELD_OUT, "test.csv": table(rows=OTHER_ROWS[6:10])},
            (20, 6, 4),
        ),
        (
            {
                "train/part-1.csv": CLEAN,
                "train/part-2.csv": table(rows=OTHER_ROWS[6:]),
                "val/part-1.csv": HELD_OUT,
            },
            (29, 6, 5),
        ),
        (
            {
                "train.csv": CLEAN,
                "test.csv": table(names=NAMES[::-1], rows=[r[::-1] for r in OTHER_ROWS[:6]]),
            },
            (17, 3, 6),
        ),
        ({"a.data": table(names=None), "a.test": table(names=None, rows=OTHER_ROWS[:6])}, (17, 3, 6)),
    ],
)
def test_tables_named_as_splits(read, files, sizes):
    dataset = read(zipped(files), label="4")
    assert tuple(dataset.manifest.splits.model_dump().values()) == sizes
    if sizes[2] == 6 and sizes[0] == 17:
        assert dataset.test.x[:, 0].tolist() == [float(row[0]) for row in OTHER_ROWS[:6]]


@pytest.mark.parametrize(
    "unlabelled",
    [table(names=NAMES[:3], rows=[row[:3] for row in ROWS]), table(rows=[[*row[:3], "?"] for row in ROWS])],
)
def test_nothing_is_left_out_unnamed(read, unlabelled):
    others = {
        "sample_submission.csv": "id,kind\n1,aaa",
        "README.txt": "",
        "plot.png": picture(0),
        "mean.npy": npz(),
    }
    dataset = read(zipped({"train.csv": CLEAN, "test.csv": unlabelled, **others}), label="kind")
    assert stored(dataset) == stored(read(CLEAN, label="kind"))
    no_labels, left_out = dataset.manifest.warnings
    assert no_labels.startswith("'test.csv' has no labels in 'kind', and was left out")
    assert all(name in left_out for name in others)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"X_train.csv": CLEAN, "y_train.csv": CLEAN}, "which of 'X_train.csv', 'y_train.csv' is the train"),
        (
            {"train.csv": CLEAN, "test.csv": HELD_OUT.replace("mass", "m")},
            "In 'test.csv': The table lacks the column 'mass'",
        ),
        (
            {"train.csv": CLEAN, "test.csv": HELD_OUT.replace("990", "x")},
            "'x' in line 2 (test.csv) of 'mass'",
        ),
    ],
)
def test_tables_that_do_not_fit_together(refusal, files, cause):
    assert cause in refusal(zipped(files), label="kind")


@pytest.mark.parametrize("gap", ["\t", " ", ",\t"])
def test_arff_values_may_be_parted_by_tabs_or_spaces(read, gap):
    head = "@relation\ta\n@attribute\tsize\treal\n@attribute\tkind\t{'big cat',dog}\n@data\n"
    rows = [(str(n / 4), ["'big cat'", "dog"][n % 2]) for n in range(20)]
    parted, clean = (head + "\n".join(map(each.join, rows)) for each in (gap, ","))
    assert read(parted).manifest == read(clean).manifest
