import numpy as np
import pandas as pd
import pytest

from normlab.datasets import export, writer
from normlab.datasets.format import SPLITS
from normlab.datasets.new_data import encode
from normlab.datasets.options import revised_options
from normlab.errors import Invalid
from tests.datasets.prepared import zipped

FORECAST = {"task": "forecast", "label": "demand", "horizon": 3, "lookback": 5}


def frame(times, **columns):
    return pd.DataFrame({"when": times, "demand": np.arange(len(times)) + 0.5, **columns})


def csv(table):
    return table.to_csv(index=False)


HOURLY = frame(pd.date_range("2024-02-27", periods=100, freq="h"))


def windows(split):
    rows = np.arange(len(split))
    return np.concatenate([split.take(rows)[:, 0], split.targets(rows)], axis=1)


def ahead(manifest, data):
    with encode(manifest, data) as encoded:
        return [chunk for chunk in encoded if chunk.y is None], encoded.report.messages()


@pytest.mark.parametrize("seed", range(8))
def test_windows_are_those_of_a_plain_loop(read, monkeypatch, seed):
    """For shuffled series with skipped times and empty cells, in blocks of a few rows."""
    monkeypatch.setattr(writer, "VALUES_IN_A_CHUNK", 100 + 150 * seed)
    random = np.random.default_rng(seed)
    lookback, horizon = random.integers(1, 7, 2).tolist()
    values = np.arange(3 * 120.0).reshape(3, 120) + 0.5
    is_row = random.random(values.shape) < 0.85
    is_row[0, 30:55] = is_row[1, :20] = False
    values[~is_row | (random.random(values.shape) < 0.1)] = np.nan
    series, steps = np.nonzero(is_row)
    names = np.searchsorted([70, 95], steps, side="right")
    table = pd.DataFrame(
        {"shop": series, "t": 10 * steps, "demand": values[is_row], "set": np.take(SPLITS, names)}
    )
    options = FORECAST | {"lookback": lookback, "horizon": horizon, "group": "shop"}
    dataset = read(csv(table.sample(frac=1, random_state=seed)), **options)

    for index, name in enumerate(SPLITS):
        expected = []
        for shop in range(3):
            own = series == shop
            first = max(steps[own].min() + lookback, steps[own & (names < index)].max(initial=-1) + 1)
            for start in range(first, steps[own & (names == index)].max() + 2 - horizon):
                window = values[shop, start - lookback : start + horizon]
                if not any(np.isnan(part).all() for part in np.split(window, [lookback])):
                    expected.append(np.nan_to_num(window).tolist())
        assert sorted(np.nan_to_num(windows(getattr(dataset, name))).tolist()) == sorted(expected)
    assert dataset.manifest.target.mean == pytest.approx(np.nanmean(values[:, :70]))


def test_the_latest_times_are_held_out_and_only_inputs_reach_back(read):
    dataset = read(csv(HOURLY), **FORECAST)
    targets = [np.unique(windows(getattr(dataset, name))[:, 5:]) - 0.5 for name in SPLITS]
    assert [each.tolist() for each in targets] == [
        list(range(*ends)) for ends in ((5, 70), (70, 85), (85, 100))
    ]
    exported = b"".join(export.exported(dataset.manifest, dataset.test)).decode()
    assert exported.splitlines() == csv(HOURLY[80:]).splitlines()


def test_files_give_splits_and_the_missing_one_is_cut(read):
    dataset = read(zipped({"train.csv": csv(HOURLY[:80]), "test.csv": csv(HOURLY[80:])}), **FORECAST)
    assert (windows(dataset.val)[0, 5], windows(dataset.test)[0, 5]) == (68.5, 80.5)


def spaced(freq, start="2020-01-01", format=None, **options):
    times = pd.date_range(start, periods=60, freq=freq, **options)
    return frame(times.strftime(format) if format else times)


def in_parts(table, **parts):
    return table.assign(**{name: table.when.dt.strftime(each) for name, each in parts.items()}).drop(
        columns="when"
    )


@pytest.mark.parametrize(
    ("table", "season", "following"),
    [
        (spaced("15min"), 96, "2020-01-01 15:00:00"),
        (spaced("D", format="%d.%m.%Y"), 7, "2020-03-01"),
        (spaced("D", format="%Y%m%d").rename(columns={"when": "date"}), 7, "2020-03-01"),
        (spaced("B", "2024-01-01"), 5, "2024-03-25"),
        (spaced("W"), 52, "2021-02-28"),
        (spaced("MS", format="%Y-%m"), 12, "2025-01-01"),
        (spaced("MS", format="%Y %b"), 12, "2025-01-01"),
        (spaced("ME", "2019-02-01"), 12, "2024-02-29"),
        (frame(pd.period_range("2000Q1", periods=60, freq="Q")), 4, "2015-01-01"),
        (spaced("YS", "1950-01-01"), None, "2010-01-01"),
        (spaced("h", "2024-10-26", tz="Europe/Berlin"), 24, "2024-10-28 10:00:00Z"),
        (in_parts(spaced("h"), Date="%Y-%m-%d", Time="%H:%M"), 24, "2020-01-03 12:00:00"),
        (in_parts(spaced("h"), year="%Y", month="%b", day="%d", hour="%H"), 24, "2020-01-03 12:00:00"),
        (frame(np.arange(60) / 10).rename(columns={"when": "t"}), None, "6"),
        (frame(1_700_000_000 + 60 * np.arange(60)), None, "1700003600"),
    ],
)
def test_times_as_people_write_them(read, table, season, following):
    manifest = read(csv(table[::-1]), **FORECAST).manifest
    assert (manifest.season, manifest.shape, manifest.warnings) == (season, (1, 5), [])
    [chunk], _ = ahead(manifest, table)
    assert chunk.x.tolist() == [[[55.5, 56.5, 57.5, 58.5, 59.5]]]
    assert chunk.carried[manifest.timing.name][0] == following


def test_one_column_is_a_series_in_the_order_of_its_rows(read):
    manifest = read(csv(HOURLY[["demand"]]), **FORECAST | {"lookback": None}).manifest
    [chunk], _ = ahead(manifest, list(range(20)))
    assert (chunk.x.tolist(), chunk.carried) == ([[list(range(11, 20))]], {"step": ["1", "2", "3"]})


def test_an_empty_row_is_a_step_only_where_no_column_gives_the_time(read):
    table = HOURLY.mask(HOURLY.demand == 2.5)
    assert np.isnan(windows(read(csv(table[["demand"]]), **FORECAST).train)[0, 2])
    assert windows(read(csv(HOURLY).replace("\n", "\n,\n"), **FORECAST).train)[0, 2] == 2.5


def test_other_columns_are_channels(read):
    heat = np.where(np.arange(100) % 9 == 1, -9999, np.arange(100) % 5)
    table = HOURLY.assign(
        id=range(100), heat=heat, sky=["sun", "rain"] * 50, note=[f"{n}th" for n in range(100)]
    )
    dataset = read(csv(table), **FORECAST)
    assert dataset.manifest.facts().feature_names == ("demand", "heat", "sky=rain", "sky=sun")
    np.testing.assert_array_equal(dataset.train.take(np.array([0]))[0, 1:, :2], [[0, np.nan], [0, 1], [1, 0]])


def with_cell(row, column, cell):
    table = HOURLY.astype(object)
    table.loc[row, column] = cell
    return table


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (with_cell(9, "when", HOURLY.when[3]), {}, "The time 2024-02-27 03:00:00 is in line 5 and line 11"),
        (
            pd.concat([HOURLY.assign(shop=shop) for shop in "ab"]),
            {},
            "set `group` to the column that names them, such as 'shop'",
        ),
        (with_cell(9, "when", "2024-02-27 08:30"), {}, "is followed by 2024-02-27 08:30:00"),
        (with_cell(9, "when", "soon"), {}, "In line 11, 'when' gives no time, but 'soon'"),
        (with_cell(9, "demand", "high"), {}, "'high' in line 11 of 'demand'"),
        (HOURLY.assign(demand="high"), {}, "A forecast predicts numbers"),
        (HOURLY.assign(demand=1), {}, "is 1 throughout"),
        (HOURLY.assign(split=["train", "test"] * 50), {}, "must follow each other"),
        (HOURLY.assign(sent=HOURLY.when), {}, "Set `time`"),
        (HOURLY.assign(shop=["a"] + [""] * 99), {"group": "shop"}, "names no series in line 3"),
        (HOURLY, {"lookback": 90}, "The train split has 70 steps"),
        (HOURLY, {"horizon": None}, "Set `horizon`"),
        (HOURLY, {"split": "random"}, "can only be time"),
    ],
)
def test_refusals(refusal, table, options, cause):
    assert cause in refusal(csv(table), **FORECAST | options)


def test_a_wrong_year_leaves_no_great_gap(read):
    assert len(read(csv(with_cell(99, "when", "2204-03-02 03:00:00")), **FORECAST).test.x) < 40


def test_each_series_is_forecast_from_its_last_value(read):
    shops = pd.concat([HOURLY.assign(shop=shop) for shop in "ab"], ignore_index=True)
    manifest = read(csv(shops), **FORECAST, group="shop").manifest
    shops.loc[97:99, "demand"] = None
    (first, second), messages = ahead(manifest, shops.drop(index=95)[:101])
    np.testing.assert_array_equal(first.x, [[[92.5, 93.5, 94.5, np.nan, 96.5]]])
    assert (first.carried["shop"], first.carried["when"][0]) == (["a"] * 3, str(HOURLY.when[97]))
    assert second.notes[0].refuses
    assert messages == ["For 'b', the model needs 5 steps up to the last 'demand', and got 2."]
    with pytest.raises(Invalid, match="step is 1 hour, and the rows are further apart"):
        ahead(manifest, HOURLY[::24])


def test_a_revised_forecast_keeps_its_other_options():
    earlier = FORECAST | {"group": "shop"}
    assert revised_options(earlier, {"time": "when", "label": "heat"}) == earlier | {
        "time": "when",
        "label": "heat",
    }
    assert "horizon" not in revised_options(earlier, {"task": "regression"})


@pytest.mark.parametrize("options", [FORECAST, {"label": "demand"}])
@pytest.mark.parametrize(
    ("name", "first", "warnings"), [("date", 43831, 1), ("date", 1, 0), ("step", 43831, 0)]
)
def test_excel_serials_stay_numbers_with_a_warning(read, options, name, first, warnings):
    table = frame(first + np.arange(60), noise=np.random.default_rng(0).normal(size=60))
    manifest = read(csv(table.rename(columns={"when": name})), **options).manifest
    assert sum("how Excel counts days" in each for each in manifest.warnings) == warnings
