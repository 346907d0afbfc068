"""The input norms of a table, and the cycles of its dates."""

import math
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import torch
from scipy.stats import kstest
from sklearn.preprocessing import RobustScaler

from normlab.datasets.format import open_dataset
from normlab.datasets.tables.dates import cycles_in
from normlab_workers.models.table_input import TableInput, with_quantiles
from tests.datasets.prepared import from_content


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("skewed")
    rows = zip(
        random.lognormal(10, 2, 1000), random.random(1000) < 0.02, random.normal(size=1000), strict=True
    )
    from_content(folder, "income,bonus,y\n" + "\n".join(f"{a},{500 * b},{y}" for a, b, y in rows), label="y")
    return open_dataset(folder)


def features(data, norm, rows=None):
    module = TableInput(with_quantiles(data, norm).manifest, norm)
    return module(torch.tensor(data.train.x if rows is None else rows)).numpy()


def test_robust_scaling_is_scikit_learns_with_a_soft_clip(skewed):
    scaled = RobustScaler().fit_transform(skewed.train.x)[:, 0]
    assert features(skewed, "robust")[:, 0] == pytest.approx(scaled / np.hypot(1, scaled / 3), abs=1e-5)


def test_quantiles_make_a_skewed_column_normal(skewed):
    assert kstest(features(skewed, "standard")[:, 0], "norm").statistic > 0.3
    assert kstest(features(skewed, "quantile")[:, 0], "norm").statistic < 0.04


@pytest.mark.parametrize("norm", ["robust", "quantile"])
def test_extremes_stay_bounded_and_in_order_and_a_rare_value_stands_out(skewed, norm):
    incomes = [-3e38, 1e3, 1e4, math.nan, 1e5, 1e6, 3e38]
    income, bonus = features(skewed, norm, [[each, 500.0 * (each == 1e4)] for each in incomes]).T
    assert (np.diff(income) > 0).all()
    assert 2.5 < -income[0] <= 3.001
    assert 2.5 < income[-1] <= 3.001
    assert income[3] == pytest.approx(0, abs=1e-6)
    assert bonus[2] - bonus[1] > 1


def test_none_only_fills_the_gaps(skewed):
    filled = features(skewed, "none", [[7.0, 500.0], [math.nan, 0.0]])
    assert filled.tolist() == [[7, 500], [pytest.approx(skewed.train.x[:, 0].mean()), 0]]


def test_a_date_gives_its_hour_weekday_and_season(tmp_path):
    random = np.random.default_rng(0)
    times = [
        datetime(2021, 3, 1, tzinfo=UTC) + timedelta(hours=hour)
        for hour in random.integers(20_000, size=200).tolist()
    ]
    from_content(tmp_path, "at,y\n" + "\n".join(f"{each},{random.normal()}" for each in times), label="y")
    manifest = open_dataset(tmp_path).manifest
    column = manifest.columns[0].model_copy(update={"cycles": ["hour", "weekday", "season"]})
    module = TableInput(manifest.model_copy(update={"columns": [column]}))

    def active(time):
        days = (time - datetime(2021, 1, 1, tzinfo=UTC)) / timedelta(days=1) if time else math.nan
        named = zip(column.feature_names[1:], module(torch.tensor([[days]]))[0, 1:].tolist(), strict=True)
        return {name.removeprefix("at: "): round(value) for name, value in named if abs(value) > 0.05}

    assert active(datetime(2031, 7, 2, 6, tzinfo=UTC)) == {
        "hour's sine": 1,
        "Wednesday": 1,
        "season's cosine": -1,
    }
    assert active(datetime(2019, 3, 31, 12, tzinfo=UTC)) == {
        "hour's cosine": -1,
        "Sunday": 1,
        "season's sine": 1,
    }
    assert active(None) == {}


@pytest.mark.parametrize(
    ("days", "cycles"),
    [
        (np.arange(0, 5, 1 / 24), ["hour"]),
        (np.arange(90.0), ["weekday"]),
        (np.append(np.arange(400.0), math.nan), ["weekday", "season"]),
        (np.arange(0.0, 800, 7), ["season"]),
        (np.arange(0.0, 9000, 365), []),
        (np.full(3, math.nan), []),
    ],
)
def test_only_cycles_that_the_dates_go_round_are_used(days, cycles):
    assert cycles_in(days) == cycles
