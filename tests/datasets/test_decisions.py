"""With only the label named, a table gives scores that hold for new data."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab.datasets.folds import fold_of
from normlab.datasets.labels import class_labels
from normlab.datasets.splits import as_ids, split_samples
from normlab.datasets.tables.missing_codes import find_missing_codes
from tests.datasets.prepared import npz, zipped

ROWS = 240
QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def frame(**columns):
    """`x` is different in every row, and `label` a quantity."""
    random = np.random.default_rng(0)
    return pd.DataFrame({"x": random.normal(size=ROWS), "label": random.normal(size=ROWS)} | columns)


@pytest.fixture
def upload(read):
    return lambda rows, **options: read(rows.to_csv(index=False), **options)


def names(dataset):
    return [column.name for column in dataset.manifest.columns]


def by_split(dataset, rows, column):
    """What each split holds of one column of the file, found by way of `x`."""
    of_x = dict(zip(rows["x"].astype(np.float32), rows[column], strict=True))
    return [{of_x[x] for x in split.x[:, 0]} for split in (dataset.train, dataset.val, dataset.test)]


def are_apart(sets):
    return sum(map(len, sets)) == len(set.union(*sets))


WHO = np.arange(ROWS) // 6
MIXED = np.random.default_rng(1).permutation(WHO)
DAYS = pd.date_range("2023-01-01", periods=ROWS)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("patient_id", {"patient_id": MIXED * 37}),
        ("Customer", {"Customer": [f"c{n}" for n in MIXED]}),
        ("subject#", {"subject#": MIXED}),
        ("deviceId", {"deviceId": MIXED, "when": DAYS}),
        ("Rat", {"Rat": WHO, "week": np.arange(ROWS) % 6}),
        ("name", {"name": [f"n{n}" for n in MIXED], "label": MIXED % 2}),
    ],
)
def test_who_repeats_stays_in_one_split_and_is_no_input(upload, name, columns):
    rows = frame(**columns)
    for dataset in (upload(rows), upload(rows, ignore=[name])):
        assert (dataset.manifest.split_by, name in names(dataset)) == ("group", False)
        assert are_apart(by_split(dataset, rows, name))
    assert not are_apart(by_split(upload(rows, split="random"), rows, name))


@pytest.mark.parametrize(
    "columns",
    [
        {"patient_age": 30 + MIXED},
        {"device": np.array(["phone", "tablet", "desktop"])[MIXED % 3]},
        {"town": [f"t{n % 20}" for n in MIXED]},
        {"category_id": MIXED % 20},
        {"born": np.random.default_rng(2).permutation(DAYS)},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_an_ordinary_column_is_an_input_and_splits_nothing(upload, columns):
    dataset = upload(frame(**columns))
    assert (dataset.manifest.split_by, names(dataset)) == ("random", ["x", *columns])


def test_it_asks_which_of_two_crossing_ids_is_the_group(upload, refusal):
    rows = frame(user_id=WHO, device_id=MIXED)
    assert "set `group` to that column" in refusal(rows.to_csv(index=False))
    assert are_apart(by_split(upload(rows, group="DEVICE_ID"), rows, "device_id"))


@pytest.mark.parametrize(
    "columns",
    [
        {"when": DAYS},
        {"when": DAYS[::-1]},
        {"when": DAYS[WHO]},
        {"year": 2000 + WHO // 4},
        {"Month": DAYS.month, "Day": DAYS.day},
        {"year": DAYS.year, "month": DAYS.month, "day": DAYS.day},
    ],
)
def test_rows_in_the_order_of_time_hold_out_the_latest(upload, columns):
    rows = frame(**columns)
    dataset = upload(rows)
    train, val, test = by_split(dataset, rows.assign(t=[*zip(*columns.values(), strict=True)]), "t")
    assert dataset.manifest.split_by == "time"
    assert max(train) < min(val) <= max(val) < min(test)


def test_the_options_of_a_split(upload, refusal):
    rows = frame(when=np.random.default_rng(2).permutation(DAYS), step=MIXED)
    for column, options in (("when", {"split": "time"}), ("step", {"time": "step"})):
        train, _, test = by_split(upload(rows, **options), rows, column)
        assert max(train) < min(test)
    content = frame().to_csv(index=False)
    assert "Set `time` to the column" in refusal(content, split="time")
    assert "Set `group` to the column" in refusal(content, split="group")
    assert "other than the label" in refusal(content, group="label")


def test_copies_stay_in_one_split(upload, read):
    rows = frame(z=np.arange(ROWS) * 0.37 % 5).iloc[WHO].assign(row_id=range(ROWS))
    x = np.random.default_rng(0).random((40, 3, 4), np.float32)[MIXED]
    for dataset in (upload(rows), read(npz(x=x, y=MIXED % 2)), read(npz(x=x[:, 0], y=MIXED % 2))):
        splits = (dataset.train, dataset.val, dataset.test)
        assert are_apart([{sample.tobytes() for sample in split.x} for split in splits])
        assert sum(map(len, splits)) == ROWS


def test_rows_that_are_equal_by_chance_are_no_copies(upload):
    dataset = upload(frame(x=MIXED % 4, deck=WHO % 5))
    assert (dataset.groups, dataset.manifest.decisions) == (None, [])


def test_the_overlap_of_given_splits_is_counted_and_not_scored(read):
    rows = frame(z=np.arange(ROWS) * 0.37 % 5)
    files = {"train.csv": rows[:200].to_csv(index=False), "test.csv": rows[194:].to_csv(index=False)}
    dataset = read(zipped(files))
    assert dataset.test.x[:, 0].tolist() == rows["x"][200:].astype(np.float32).tolist()
    assert "6 of the 46 samples of test are also in train" in dataset.manifest.decisions[0]


@QUICK
@given(st.lists(st.integers(1, 12), min_size=15, max_size=60), st.integers(0, 2**32 - 1))
def test_groups_and_copies_are_never_torn_apart(sizes, seed):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    copies = np.arange(len(groups))
    copies[-1] = 0
    split = split_samples(class_labels("ab", copies % 2, None), seed, copies, groups).of_sample
    assert len({*zip(groups, split, strict=True)}) == len(sizes)
    assert (split[0], set(split)) == (split[-1], {0, 1, 2})


def test_folds_share_out_train_and_val_and_keep_groups_whole(upload):
    rows = frame(patient=MIXED)
    dataset = upload(rows)
    folds = [by_split(fold_of(dataset, index, 5), rows, "patient") for index in range(5)]
    train, val, _ = by_split(dataset, rows, "patient")
    assert all(are_apart(fold) and fold[0] | fold[1] == train | val for fold in folds)
    assert sorted(each for fold in folds for each in fold[1]) == sorted(train | val)


PRICE = np.random.default_rng(3).uniform(10, 99, ROWS).round(2)
TIP = np.random.default_rng(4).uniform(0, 9, ROWS).round(2)


@pytest.mark.parametrize(
    "columns",
    [
        {"n": range(ROWS)},
        {"n": np.arange(ROWS) % 150},
        {"order_number": np.arange(ROWS) ** 2},
        {"Unnamed: 0": as_ids(MIXED)},
        {"email": [f"p{n}@example.invalid" for n in range(ROWS)]},
        {"cents": PRICE * 100, "label": PRICE},
        {"log": np.log(PRICE).round(4), "label": PRICE},
        {"fare": PRICE, "tip": TIP, "label": (PRICE + TIP).round(2)},
        {"alive": np.array(["no", "yes"])[MIXED % 2], "label": MIXED % 2},
        {"country": ["NZ"] * ROWS},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_identifiers_and_copies_of_the_label_are_left_out_until_kept(upload, columns):
    rows, leaks = frame(**columns), [name for name in columns if name != "label"]
    dataset = upload(rows)
    assert names(dataset) == ["x"]
    assert all(repr(name) in " ".join(dataset.manifest.decisions) for name in leaks)
    assert names(upload(rows, keep=leaks)) == ["x", *leaks]


def test_a_rare_label_is_not_copied_by_a_column_that_is_nearly_constant(upload):
    assert names(upload(frame(flag=np.arange(ROWS) == 7, label=np.arange(ROWS) < 2))) == ["x", "flag"]


def test_no_value_of_a_few_rows_is_stored_in_what_travels(upload):
    surnames = ["Smith" if n % 3 == 0 else f"Surname{n // 2}" for n in range(ROWS)]
    emails = [f"p{n}@example.invalid" for n in range(ROWS)]
    rows = frame(surname=surnames, email=emails, label=PRICE * 1013, wage=TIP * 1013, born=DAYS[MIXED + 9])
    dataset = upload(rows, keep=["email"], categorical=["surname"])
    stored = dataset.manifest.for_sharing().model_dump_json()

    assert [column.categories for column in dataset.manifest.columns[1:3]] == [
        ["Smith", "(other)"],
        ["(other)"],
    ]
    extremes = [str(int(rows[name].max())) for name in ("label", "wage")]
    assert not [text for text in ("Surname", "@example", "2023-01-10", *extremes) if text in stored]


def test_spellings_are_one_category_but_genotypes_are_not(upload):
    rows = frame(side=np.array(["SOUTH", "South", "South", "North"])[MIXED % 4], gene=["AA", "Aa", "aa"] * 80)
    assert [column.categories for column in upload(rows).manifest.columns[1:]] == [
        ["North", "South"],
        ["AA", "Aa", "aa"],
    ]
    assert len(upload(rows, categorical=["side"]).manifest.columns[1].categories) == 3


@pytest.mark.parametrize(
    ("usual", "odd", "codes"),
    [
        (np.arange(500, 2500, 7), [-200] * 9, [-200]),
        (np.linspace(-5, 40, 99), [-200] * 9, [-200]),
        (np.arange(18, 90), [999] * 3 + [998] * 3, [998, 999]),
        (np.arange(1, 6), [-9] * 5 + [99] * 5, [-9, 99]),
        (np.arange(500, 2500, 7), [0] * 50, []),
        (np.arange(0, 900), [-1] * 50, []),
        (np.arange(-1, 2), [-1] * 50, []),
        (np.array([10, 20, 50, 100, 200]), [1000] * 9, []),
        (np.arange(15, 500) * 1000, [500_001] * 50, []),
        (np.arange(18, 90), [5000], []),
    ],
)
def test_a_recurring_number_far_from_the_others_is_a_code(usual, odd, codes):
    assert find_missing_codes(np.array([*usual, *odd], float)) == codes


def test_a_code_is_missing_in_inputs_and_label_until_kept(upload, refusal):
    rows = frame(level=np.where(MIXED < 4, -200, PRICE), label=np.where(WHO < 3, -200, TIP))
    dataset = upload(rows)
    level = dataset.manifest.columns[1]
    assert (dataset.manifest.target.min >= 0, np.nanmin(dataset.train.x[:, 1]) >= 10) == (True, True)
    assert level.feature_names == ["level", "level is missing"]

    kept = upload(rows, keep=["level", "label"])
    assert (kept.manifest.target.min, kept.train.x[:, 1].min()) == (-200, -200)
    losses = frame(label=np.where(WHO < 20, -50, PRICE)).to_csv(index=False)
    assert "If it is real, add 'label' to `keep`" in refusal(losses)


def test_numbered_schools_are_groups_and_years_of_school_are_an_input(upload):
    schools, years = frame(school=1000 + 37 * WHO), frame(school=MIXED % 21)

    assert are_apart(by_split(upload(schools), schools, "school"))
    assert names(upload(years)) == ["x", "school"]


def test_a_column_of_train_and_test_gives_the_splits_unless_an_option_does(upload):
    rows = frame(case=np.where(MIXED < 10, "Test", "Train"))

    followed, overruled = upload(rows), upload(rows, split="random")

    assert by_split(followed, rows, "case") == [{"Train"}, {"Train"}, {"Test"}]
    assert (len(followed.test.y), len(overruled.test.y)) == (60, 36)
    assert names(followed) == names(overruled) == ["x"]


def test_bands_of_the_target_are_left_out_and_a_strong_cause_is_kept(upload):
    rows = frame()
    banded = rows.assign(band=pd.cut(rows["label"], [-9, -0.5, 0.5, 9], labels=["low", "normal", "high"]))
    caused = rows.assign(treated=WHO % 2, label=rows["label"] + 20 * (WHO % 2))

    assert names(upload(banded)) == names(upload(banded.round({"label": 2}))) == ["x"]
    assert names(upload(banded, keep=["band"])) == ["x", "band"]
    assert names(upload(caused)) == ["x", "treated"]


def test_numbered_answers_are_categories_without_a_warning(upload):
    dataset = upload(frame(status=np.where(MIXED % 2, "1. Never Married", "2. Married")))

    assert dataset.manifest.columns[1].categories == ["1. Never Married", "2. Married"]
    assert dataset.manifest.warnings == []


def test_notes_above_a_table_of_full_names_do_not_make_the_space_its_delimiter(read):
    rows = frame(who=[f"Name {n} Surname" for n in range(ROWS)])[:50]

    dataset = read("# Exported: 2015-09-25\n# Source: shop\n" + rows.to_csv(index=False), label="label")

    assert names(dataset) == ["x"]
