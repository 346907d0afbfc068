"""Numbers, dates and labels as people write them."""

from datetime import date, datetime, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab.datasets.tables.cells import parse_number
from normlab.datasets.tables.dates import parse_clock, parse_date
from tests.datasets.test_tables import CLEAN, NAMES, ROWS, all_rows, table, with_column

QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def first_column(read, cells, **options):
    """The column, the values of `cells` in it, and the warnings. The cells repeat to fill the table."""
    dataset = read(with_column((cells * 20)[:20]), label="kind", **options)
    return (
        dataset.manifest.columns[0],
        all_rows(dataset)[: len(cells), 0],
        " ".join(dataset.manifest.warnings),
    )


@pytest.mark.parametrize(
    ("cells", "values", "unit"),
    [
        (["₹100.00", "₹1,00,000.50", "-₹3"], [100, 100_000.5, -3], "₹"),
        (["100 zł", "1 200 zł", "7 zł"], [100, 1200, 7], "zł"),
        (["50 kg", "61.5kg", "0"], [50, 61.5, 0], "kg"),
        (["1 year", "2 years", "3 Years"], [1, 2, 3], "year"),
        (["-3.5 °C", "20 °C", "1 °C"], [-3.5, 20, 1], "°C"),
        (["(10.50)", "3.25", "4.00-"], [-10.5, 3.25, -4], ""),
        (["$(10.50)", "($2.00)", "$ -"], [-10.5, -2, 0], "$"),
        (["USD 5", "USD 7", "USD 1,000.5"], [5, 7, 1000.5], "USD"),
        (["１２", "3", "#DIV/0!"], [12, 3, np.nan], ""),
    ],
)
def test_amounts_and_measurements_are_numbers(read, cells, values, unit):
    column, found, warnings = first_column(read, cells)
    np.testing.assert_array_equal(found, values)
    assert (column.unit, warnings) == (unit, "")


@pytest.mark.parametrize("cell", ["KX 700", "1st", "4-door", "1.2.3", "(5", "--5", "5,-", "1 2", "5 or more"])
def test_what_is_no_number(cell):
    assert parse_number(cell) is None


@QUICK
@given(st.integers(-(10**11), 10**11), st.sampled_from(["{}", "{} €", "${}", "{} km/h"]))
def test_an_amount_comes_back_in_either_convention(cents, style):
    english = f"{abs(cents) / 100:,.2f}"
    for digits in (english, english.translate(str.maketrans(".,", ",."))):
        cell = f"({style.format(digits)})" if cents < 0 else style.format(digits)
        assert {parse_number(cell).value(mark) for mark in ("point", "comma")} == {cents / 100}


def test_a_dash_is_zero_only_in_an_accounting_format(read):
    for cells in ([" 12.50 ", " -   ", " 1 "], ["(12.50)", "-", "1"]):
        _, values, warnings = first_column(read, cells)
        assert (values[1], "dashes were read as 0" in warnings) == (0, True)
        assert np.isnan(first_column(read, cells, missing=["-"])[1][1])
    assert np.isnan(first_column(read, ["12.50", "-", "1"])[1][1])


def test_dollars_have_thousands_commas_unless_the_table_suggests_otherwise(read, refusal):
    rows = [[f"${n},349", "ab"[n % 2]] for n in range(60, 80)]
    assert read(table(names=["pay", "label"], rows=rows)).train.x.min() >= 60_349
    assert "Set `decimal`" in refusal(table(";", ["pay", "label"], rows))
    assert "Set `decimal`" in refusal(table(names=["pay", "label"], rows=rows).replace("$", ""))


def test_a_missing_number_matches_however_it_is_written(read):
    column, values, _ = first_column(read, ["-999.0", "-999", "-9.99e2", "-999.000", "999"], missing=["-999"])
    assert (np.isnan(values).tolist(), column.missing) == ([True] * 4 + [False], 16)
    labels = read(with_column(["1.0", "2.0", "-999.0", "1.0"] * 5), label="extra", missing=["-999"])
    assert labels.manifest.class_counts == {"1": 10, "2": 5}


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (
            [f"PC {n}" if n % 4 == 0 else str(113_800 + n) for n in range(20)],
            "mixes numbers with text such as 'PC 0'",
        ),
        (
            [f"{n} lb" if n % 4 == 0 else f"{n} kg" for n in range(20)],
            "mixes numbers with text such as '0 lb'",
        ),
        (["12A", "14B", "3C"], "numbers in several units"),
    ],
)
def test_codes_and_mixed_units_are_categories(read, cells, warning):
    column, _, warnings = first_column(read, cells, keep=["extra"])
    assert (column.type, warning in warnings) == ("category", True)


@pytest.mark.parametrize("total", [["Total", "9", "", ""], ["12.5", "9", "", "TOTAL:"]])
def test_a_last_row_of_totals_is_left_out_and_named(read, total):
    manifest = read(table(rows=[*ROWS, total]), label="kind").manifest
    assert manifest.content_hash == read(CLEAN, label="kind").manifest.content_hash
    assert manifest.warnings[0].startswith("The last line, 22, holds totals")


def test_a_class_may_be_called_total(read):
    assert read(CLEAN.replace("bbb", "Total"), label="kind").manifest.class_counts["Total"] == 10


def test_single_quotes(read):
    content = "\n".join(",".join(f"'{cell}'" for cell in row) for row in [NAMES, *ROWS])
    assert read(content, label="kind").manifest == read(CLEAN, label="kind").manifest


@pytest.mark.parametrize(
    "style",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
        "%a, %d %b %Y",
    ],
)
def test_dates_are_days_since_the_earliest_year(read, style):
    cells = [(date(2023, 12, 30) + timedelta(days)).strftime(style) for days in (3, 0, 62)]
    column, values, warnings = first_column(read, cells)
    assert (column.time, column.origin, values.tolist(), warnings) == (
        "date",
        date(2023, 1, 1),
        [366, 363, 425],
        "",
    )


@QUICK
@given(st.datetimes(*map(datetime.fromisoformat, ["1900-01-01", "2100-01-01"])), st.integers(-24, 24))
def test_an_instant_is_the_same_in_any_zone_and_on_either_clock(moment, half_hours):
    moment = moment.replace(microsecond=0)
    expected = (moment - datetime.fromordinal(1)) / timedelta(days=1) + 1
    offset = f"{'-' if half_hours < 0 else '+'}{abs(half_hours) // 2:02}:{abs(half_hours) % 2 * 30:02}"
    local = (moment + timedelta(minutes=30 * half_hours)).isoformat() + offset
    for cell in (local, f"{moment}Z", f"{moment:%m/%d/%Y %I:%M:%S %p}"):
        assert parse_date(cell, "month-first") == pytest.approx(expected, abs=1e-8)


def test_times_of_day_are_hours(read):
    column, values, _ = first_column(read, ["09:30", "2:15 PM", "00:00:36"])
    assert (column.time, values.tolist()) == ("clock", pytest.approx([9.5, 14.25, 0.01]))
    assert (parse_clock("16:9"), parse_date("1.2.10", "day-first")) == (None, None)


def test_ambiguous_dates_are_asked_about(read, refusal):
    cells = ["01/02/2024", "01/03/2024", "01/01/2024"]
    question = refusal(with_column((cells * 20)[:20]), label="kind")
    assert "'01/02/2024' could have the day or the month first. Set `date_order`" in question
    assert first_column(read, cells, date_order="month-first")[1].tolist() == [1, 2, 0]
    _, values, warnings = first_column(read, cells, date_order="day-first")
    assert (values.tolist(), warnings) == ([31, 60, 0], "")
    assert first_column(read, cells, categorical=["extra"])[0].categories == sorted(cells)


def test_an_impossible_date_is_missing_and_named(read):
    column, values, warnings = first_column(read, [f"2023-02-{day}" for day in range(10, 30)])
    assert (column.missing, bool(np.isnan(values[-1])), "The first is in line 21" in warnings) == (
        1,
        True,
        True,
    )


def test_dates_among_many_words_are_categories_with_a_warning(read):
    column, _, warnings = first_column(read, ["2024-01-01", "2024-01-02", "never"])
    assert (column.type, "too many other cells" in warnings) == ("category", True)
    assert first_column(read, ["2024-01-01", "2024-01-02", "never"], missing=["never"])[0].time == "date"


def test_labels_that_differ_in_a_dot_are_one_class(read):
    manifest = read(with_column([">50K.", ">50K.", ">50K", "<=50K"] * 5), label="extra").manifest
    assert manifest.class_counts == {"<=50K": 5, ">50K": 15}
    assert "'>50K.' joined '>50K'" in manifest.warnings[0]


def labelled(labels):
    return table(names=["size", "label"], rows=[[n % 7, label] for n, label in enumerate(labels)])


def test_regression_reads_its_label_as_any_number(read, refusal):
    content = labelled(["-" if n == 3 else f"{n},5 kg" for n in range(20)])
    dataset = read(content, task="regression")
    targets = np.concatenate([dataset.train.y, dataset.val.y, dataset.test.y])
    assert sorted(targets) == [n + 0.5 for n in range(20) if n != 3]
    assert dataset.manifest.warnings == ["1 row has no label, and was dropped. The first is line 5."]
    assert "'aaa' in line 2 of 'kind' is none" in refusal(CLEAN, label="kind", task="regression")
    assert "'lots' in line 2" in refusal(labelled(["lots", *range(90)]))
    assert "set `task` to regression" in refusal(labelled(range(90)), task="classification")
