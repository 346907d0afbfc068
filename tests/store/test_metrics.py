import math
import random

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab.records import Series
from normlab.service.store import metrics, statistics
from tests.support.stores import queue_runs


@pytest.fixture
def series(store):
    (run_id,) = queue_runs(store)

    class Stored:
        def append(self, steps, values=None):
            with store.database.writing() as session:
                metrics.append(session, run_id, "loss", Series(steps=steps, values=values or steps))

        def drop_after(self, step):
            with store.database.writing() as session:
                metrics.drop_after(session, run_id, step)

        def read(self, **options):
            with store.database.reading() as session:
                return metrics.read(session, run_id, max_points=100_000, **options).get("loss")

    return Stored()


def test_points_come_back_whole_however_they_were_cut(series):
    for start, stop in [(1, 2), (2, 1024), (1024, 1025), (1025, 4000), (3990, 4001), (5, 9)]:
        series.append(range(start, stop))
    assert series.read() == Series(steps=range(1, 4001), values=range(1, 4001))
    assert series.read(after={"loss": 3998, "other": 5000}).steps == [3999, 4000]
    assert series.read(names=["other"]) is None


def test_several_series_take_points_in_any_order(store, monkeypatch):
    monkeypatch.setattr(metrics, "POINTS_PER_BLOCK", 4)
    (run_id,), draw, expected = queue_runs(store), random.Random(0), {"a": {}, "b": {}, "c": {}}
    with store.database.writing() as session:
        for write in range(60):
            new = {}
            for name in draw.sample(sorted(expected), 2):
                start = draw.randrange(5 * write + 1)
                steps = draw.sample(range(start, start + 12), draw.randrange(6))
                new[name] = Series(steps=steps, values=[write] * len(steps))
            late = [
                name
                for name, each in new.items()
                if min(each.steps, default=math.inf) <= max(expected[name], default=-1)
            ]

            assert metrics.extend(session, run_id, new) == len(late)

            for name, each in new.items():
                expected[name] |= dict.fromkeys(each.steps, write)
                assert metrics.read_points(session, run_id, name).tolist() == sorted(expected[name].items())


def test_statistics_are_packed_as_safetensors_would():
    series = {"weight": [1.5, -2.0], "bias": [math.inf], "Gap": [0.1, 3.0, 4.0], "none": [], "é": [7.0]}

    assert statistics._pack(series) == safetensors.numpy.save(
        {name: np.float32(row) for name, row in series.items()}
    )


def test_non_finite_values_and_large_steps_survive(series):
    series.append([1, 2, 2**40], [math.nan, math.inf, -math.inf])
    expected = f'{{"steps":[1,2,{2**40}],"values":["NaN","Infinity","-Infinity"]}}'
    assert series.read().model_dump_json() == expected


@pytest.mark.parametrize("step", [1, 1024, 1500])
def test_a_series_goes_on_from_where_it_was_rewound(series, step):
    series.append(range(1, 3000), [0.0] * 2999)
    series.drop_after(step)
    series.append(range(step + 1, 2000))
    assert series.read() == Series(steps=range(1, 2000), values=[0] * step + [*range(step + 1, 2000)])


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(1, 3000), st.integers(1, 400), st.sampled_from([1e9, -1e9, math.nan]), st.data())
def test_thinning_keeps_real_points_and_any_spike(length, max_points, spike, data):
    points = np.zeros(length, metrics.POINT)
    points["step"], points["value"] = np.arange(length), np.random.default_rng(length).normal(size=length)
    at = data.draw(st.integers(0, length - 1))
    points["value"][at] = spike

    thinned = metrics.thin(points, max_points)

    assert 1 <= len(thinned) <= max_points
    assert np.all(np.diff(thinned["step"]) > 0)
    np.testing.assert_array_equal(thinned["value"], points["value"][thinned["step"]])
    assert at in thinned["step"] or max_points == 1
    assert {0, length - 1} <= set(thinned["step"]) or max_points < 4
