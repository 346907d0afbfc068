import csv
import gzip
import io

import duckdb
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.datasets.prepared import stored, zipped

NAMES = ["length", "mass", "home town", "kind"]
ROWS = [
    [
        f"{(n - 3) * 1.25}",
        "" if n == 4 else f"{990 + 7 * n}",
        ["Köln", "New York", ""][n % 3],
        "ab"[n % 2] * 3,
    ]
    for n in range(20)
]


def table(delimiter=",", names=NAMES, rows=ROWS, cell=str, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n", **dialect})
    writer.writerows([*([names] if names else []), *([cell(value) for value in row] for row in rows)])
    return text.getvalue()


def edited(row, column, value):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = value
    return table(rows=rows)


def with_column(cells, name="extra"):
    return table(names=[name, *NAMES], rows=[[cell, *row] for cell, row in zip(cells, ROWS, strict=True)])


def all_rows(dataset):
    """In the order of `length`, which is that of the file."""
    x = np.concatenate([dataset.train.x, dataset.val.x, dataset.test.x])
    return x[np.argsort(x[:, [column.name for column in dataset.manifest.columns].index("length")])]


CLEAN = table()
# For a second file: copies of the first one's rows would be left out of it.
OTHER_ROWS = [[f"{float(first) + 0.5}", *rest] for first, *rest in ROWS]
GERMAN = str.maketrans(".,", ",.")


def grouped(value):
    return f"{int(value):,}" if value.isdigit() else value


def test_a_clean_table(read):
    dataset = read(CLEAN, label="kind")
    manifest = dataset.manifest
    assert [
        column.model_dump(include={"name", "type", "categories", "missing"}) for column in manifest.columns
    ] == [
        {"name": "length", "type": "number", "categories": None, "missing": 0},
        {"name": "mass", "type": "number", "categories": None, "missing": 1},
        {"name": "home town", "type": "category", "categories": ["Köln", "New York"], "missing": 6},
    ]
    assert (manifest.label, manifest.class_counts, manifest.warnings) == ("kind", {"aaa": 10, "bbb": 10}, [])
    assert (manifest.facts().shape, manifest.facts().features) == ((3,), (4,))
    assert (manifest.scaling.mean[2], manifest.scaling.std[2]) == (0, 1)
    np.testing.assert_array_equal(
        all_rows(dataset)[3:6], [[0, 1011, 0], [1.25, np.nan, 1], [2.5, 1025, np.nan]]
    )


SAVED = {
    "semicolons, decimal commas": table(";", cell=lambda value: value.translate(GERMAN)),
    "quoted decimal commas": table(cell=lambda value: value.translate(GERMAN)),
    "thousands": table(cell=grouped),
    "German thousands": table(";", cell=lambda value: grouped(value).translate(GERMAN)),
    "spaced thousands": table(cell=lambda value: grouped(value).replace(",", "\u202f")),
    "currency": table(cell=lambda value: f"${grouped(value)}" if value.isdigit() else value),
    "typeset minus": CLEAN.replace("-", "−"),
    "exponents": table(cell=lambda value: f"{float(value):E}" if "." in value else value),
    "tabs": table("\t"),
    "pipes": table("|"),
    "spaces": table(" ", cell=lambda value: value or "?").replace("5 ", "5 \t  ").replace("\n", " \n  "),
    "decomposed accents": CLEAN.replace("ö", "o\u0308", 2),
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows lines": table(lineterminator="\r\n"),
    "old Mac lines": table(lineterminator="\r"),
    "no last line end": CLEAN.rstrip(),
    "all quoted and padded": table(quoting=csv.QUOTE_ALL).replace(",", " , "),
    "padded": table(names=[f" {name}\u00a0" for name in NAMES], cell=lambda value: f"  {value} "),
    "empty rows": "\n,,,\n" + CLEAN.replace("bbb\n", "bbb\n\n , ,,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "trailing delimiters under the header": CLEAN.replace("\n", ",\n").replace("kind,", "kind"),
    "empty first column": with_column([""] * 20, name=""),
    "joined files": table(rows=ROWS[:9]) + table(rows=ROWS[9:]),
    "gzip": gzip.compress(CLEAN.encode()),
    "zip": zipped({"data/table.csv": CLEAN.encode()}),
    **{
        f"missing as {mark}": table(cell=lambda v, mark=mark: v or mark)
        for mark in ("NA", "?", "#N/A", "null")
    },
    "missing number as a dash": edited(4, 1, "-"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_as_people_save_it_is_the_clean_one(read, saved):
    dataset = read(SAVED[saved], label="kind")
    assert (stored(dataset), dataset.manifest.warnings) == (stored(read(CLEAN, label="kind")), [])


@pytest.mark.parametrize(
    "title",
    [
        "My table\n",
        "My table,,,\n\n",
        "Exported,2024,,\n",
        "# one, two, three\n# four\n",
        "sep=,\n",
        "2024\n",
    ],
)
def test_titles_are_skipped_and_named(read, title):
    manifest = read(title + CLEAN, label="kind").manifest
    assert manifest.model_copy(update={"warnings": []}) == read(CLEAN, label="kind").manifest
    assert "The lines above the table were skipped" in manifest.warnings[0]


@pytest.mark.parametrize("label", [None, "4", "-1", "column4"])
def test_no_header(read, label):
    manifest = read(table(names=None), label=label).manifest
    assert manifest.content_hash == read(CLEAN, label="kind").manifest.content_hash
    assert [column.name for column in manifest.columns] == ["column1", "column2", "column3"]
    assert "has no header" in manifest.warnings[0]


@pytest.mark.parametrize("first", [["1.5", "", "", "aaa"], ["?", "?", "Köln", "aaa"], ["", "", "", "aaa"]])
@pytest.mark.parametrize("names", [None, NAMES])
def test_a_sparse_first_row_is_data(read, names, first):
    assert read(table(names=names, rows=[first, *ROWS]), label="4").manifest.class_counts["aaa"] == 11


@pytest.mark.parametrize("names", [None, ["town", "class"]])
def test_a_table_of_text_alone(read, names):
    manifest = read(table(names=names, rows=[row[2:] for row in ROWS])).manifest
    assert manifest.class_counts == {"aaa": 10, "bbb": 10}


def test_a_header_of_numbers(read, refusal):
    assert read(table(names=["400", "410", "420", "kind"]), label="kind").manifest.columns[0].name == "400"
    counted = table(names=["0", "1", "2", "3"])
    assert "Set `header`" in refusal(counted, label="3")
    assert read(counted, label="3", header=True).manifest.class_counts == {"aaa": 10, "bbb": 10}


def test_row_names_without_a_cell_in_the_header(read):
    manifest = read(
        table(rows=[[f"r{n}", *row] for n, row in enumerate(ROWS)]), label="kind", ignore=["1"]
    ).manifest
    assert manifest.columns == read(CLEAN, label="kind").manifest.columns


def test_options_find_names_loosely(read):
    manifest = read(CLEAN, label=" KIND", ignore=["Home_Town", "1"]).manifest
    assert [column.name for column in manifest.columns] == ["mass"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_need_the_option(read, refusal, encoding):
    assert "set `encoding`" in refusal(CLEAN.encode(encoding), label="kind")
    assert stored(read(CLEAN.encode(encoding), label="kind", encoding=encoding)) == stored(
        read(CLEAN, label="4")
    )


def test_parquet_is_the_clean_table(read, refusal, tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN, encoding="utf-8")
    source = duckdb.read_csv(str(tmp_path / "clean.csv")).select("*, [1, 2] AS nested")
    source.write_parquet(str(tmp_path / "clean.parquet"))
    content = (tmp_path / "clean.parquet").read_bytes()
    assert "'nested' are lists or bytes" in refusal(content, label="kind")
    assert stored(read(content, label="kind", ignore=["nested"])) == stored(read(CLEAN, label="kind"))


def test_a_mark_that_reads_both_ways_asks_for_decimal(read, refusal):
    content = "mass;label\n" + "".join(f"1,{n:03};{n % 2}\n" for n in range(500, 520))
    assert "'1,500' in line 2 of 'mass' could have a decimal mark" in refusal(content)
    assert 1.5 <= read(content, decimal="comma").train.x.min() < 1.52
    assert 1500 <= read(content, decimal="point").train.x.min() < 1520


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (edited(7, 0, "1.2.x"), "'1.2.x' in line 9 of 'length' is no number"),
        (edited(7, 0, "inf"), "'inf' in line 9"),
        (edited(7, 0, "1,5"), "'1,5' in line 9 of 'length' has no decimal point"),
        (edited(7, 0, "5%"), "'5%' in line 9 of 'length' has another unit"),
        (edited(7, 0, "1e40"), "line 9 of 'length' is past float32"),
        (edited(7, 0, "1e400"), "line 9 of 'length' is past float32"),
        (CLEAN + "1,2,3,4,5\n", "Line 22 has 5 cells where other rows have 4"),
        (CLEAN + "Total: 20\n", "Line 22 has 1 cell"),
        (table(rows=ROWS * 20) + "1,2\n", "Line 402 has 2 cells"),
        (CLEAN.replace("990,Köln,aaa", '990,Köln,"aaa'), "Line 2 cannot be read"),
        (CLEAN.replace("1116,Köln,aaa", '1116,Köln,"aaa'), "Line 20 cannot be read"),
        (table(names=["a", "a", "b", "kind"]), "Several columns are named 'a'"),
        (table(names=["a", "b", "c", "d", "kind"]), "Line 1 names 5 columns"),
        (table(rows=[]), "No row has a label"),
        ("kind\na\nb\n", "only one column"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_what_does_not_fit_is_refused_with_its_line(refusal, content, cause):
    assert cause in refusal(content, label="kind")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "Set `label` to the column to predict: one of 'length', 'mass', 'home town', 'kind'"),
        ({"label": "knid"}, "No column is named 'knid'"),
        ({"label": "kind", "ignore": ["5"]}, "ignore: No column is named '5'"),
        ({"label": "kind", "ignore": ["kind"]}, "cannot be ignored"),
        ({"label": "kind", "ignore": ["1", "2", "3"]}, "No column is left"),
    ],
)
def test_faulty_options(refusal, options, cause):
    assert cause in refusal(CLEAN, **options)


def test_missing_and_categorical_settle_a_mixed_column(read):
    content = edited(7, 0, "unknown")
    assert read(content, label="kind", missing=["unknown"]).manifest.columns[0].missing == 1
    assert read(content, label="kind", categorical=["length"]).manifest.columns[0].type == "category"
    regions = read(with_column(["NA", "EU"] * 10), label="kind", categorical=["extra"]).manifest
    assert regions.columns[0].categories == ["EU", "NA"]


def test_only_rows_without_a_label_are_dropped(read):
    manifest = read(CLEAN + "oops,1,Paris,\n1,1,Paris,NA\n,,,aaa\n", label="kind").manifest
    assert manifest.class_counts == {"aaa": 11, "bbb": 10}
    assert manifest.warnings == ["2 rows have no label, and were dropped. The first is line 22."]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["2", "2.0", "10", "1e1"], ["2", "10"]),
        (["yes", "yes", "YES", "no"], ["no", "yes"]),
        (["a", "A", "a", "A"], ["A", "a"]),
        (["1,5", "15", "1,5", "15"], ["15", "1,5"]),
        (["007", "010", "007", "010"], ["007", "010"]),
    ],
)
def test_spellings_of_a_class(read, labels, classes):
    assert read(with_column(labels * 5), label="extra").manifest.classes == classes


def test_a_few_numbers_with_a_word_are_categories(read):
    [found] = read(with_column(["2", "3", "4", "more"] * 5), label="kind").manifest.warnings
    assert "mixes a few numbers with 'more'" in found


def test_a_nul_is_blamed_on_its_line_and_not_on_the_encoding(refusal):
    assert "Line 9 holds a NUL character" in refusal(edited(7, 2, "Bonn\0"), label="kind")
    assert "set `encoding`" in refusal(CLEAN.replace("ö", "o").encode("utf-16-le"), label="kind")


@settings(
    derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
@given(
    numbers=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=4, max_size=4),
    word=st.text("ab,;|\t '\"\n$1é\\", max_size=8).map("x{}x".format),
    delimiter=st.sampled_from(",;\t|"),
)
def test_whatever_a_csv_writer_wrote_comes_back(read, numbers, word, delimiter):
    rows = [[n, numbers[n % 4], word, n % 2] for n in range(12)]
    dataset = read(
        table(delimiter, ["length", "value", word, "label"], rows), decimal="point", keep=["2", "3"]
    )
    assert all_rows(dataset)[:, 1].tolist() == numbers * 3
    assert (dataset.manifest.columns[2].name, dataset.manifest.columns[2].categories) == (word, [word])
