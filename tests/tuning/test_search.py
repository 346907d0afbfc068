import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from normlab.comparison.tuning.pruning import check_steps, is_hopeless
from normlab.comparison.tuning.range_edges import search_warnings
from normlab.comparison.tuning.search import Search
from normlab.comparison.tuning.trials import Trial, TrialResult, best_first
from normlab.scores.metrics import ACCURACY, RMSE
from normlab.spec.tuning import Range, Space, trial_budget

RATES = Range(low=1e-4, high=10, log=True)


def trial(values, score, loss=None, steps=1):
    result = TrialResult(outcome="diverged" if score is None else "completed", score=score, loss=loss)
    return Trial(run_id=1, values=values, status="succeeded", steps=steps, result=result)


def searched(space, objective, whole=(), trials=8, metric=ACCURACY):
    search, earlier = Search(space, whole, trial_budget(space, whole, trials), metric), []
    while proposals := search.next_round(earlier):
        earlier += [trial(values, objective(values)) for values in proposals]
    return best_first(earlier, metric)


@pytest.mark.parametrize("peak", [1e-3, 0.01, 0.1, 3])
@pytest.mark.parametrize(("metric", "sign"), [(ACCURACY, -1), (RMSE, 1)])
def test_it_closes_in_on_the_peak_and_keeps_away_from_divergence(peak, metric, sign):
    def objective(values):
        return None if values["lr"] > 10 * peak else sign * abs(math.log10(values["lr"] / peak))

    ranked = searched({"lr": RATES}, objective, metric=metric)

    assert len(ranked) == 8
    assert peak / 3 < ranked[0].values["lr"] < peak * 3
    assert ranked == searched({"lr": RATES}, objective, metric=metric)


def test_a_few_combinations_are_each_tried_once():
    space = {"optimizer": [{"type": "sgd"}, None], "groups": Range(low=1, high=3)}

    ranked = searched(space, lambda values: values["groups"], whole={"groups"}, trials=50)

    assert len({repr(each.values) for each in ranked}) == len(ranked) == 6


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.floats(1e-8, 100), st.floats(1e-4, 1e4), st.booleans(), st.integers(1, 6))
def test_every_value_is_new_and_within_its_range(low, width, log, trials):
    span = Range(low=low, high=low + width, log=log)

    tried = [each.values["x"] for each in searched({"x": span}, lambda values: values["x"], trials=trials)]

    assert len(set(tried)) == trials
    assert span.low <= min(tried) <= max(tried) <= span.high


def test_a_plateau_of_equal_scores_gives_its_middle_and_is_not_widened():
    search = Search({"lr": Range(low=1e-4, high=1, log=True, widen=True)}, (), 6, ACCURACY)
    trials = [
        trial({"lr": 1e-4}, 0.8),
        *(trial({"lr": lr}, 1.0, 1 / lr) for lr in (1e-3, 0.02, 0.1, 0.5, 0.8)),
    ]

    assert search.ranked(trials)[0].values == {"lr": 0.02}
    assert search.next_round(trials) == []


@pytest.mark.parametrize(("peak", "further"), [(0.01, []), (0.3, [0.3, 0.9]), (3e-4, [0.000111, 0.000333])])
def test_a_grid_tries_the_same_values_and_widens_past_its_best(peak, further):
    grid = Range(low=1e-3, high=0.1, log=True, grid=True, widen=True)

    ranked = searched({"lr": grid}, lambda values: -abs(math.log(values["lr"] / peak)), trials=5)

    assert sorted(each.values["lr"] for each in ranked) == sorted(
        [0.001, 0.00316, 0.01, 0.0316, 0.1, *further]
    )
    assert list(search_warnings({"lr": grid}, ranked, "")) == []


def test_a_grid_is_tuned_alone():
    with pytest.raises(ValueError, match="a grid must be the only tuned path"):
        TypeAdapter(Space).validate_python({"lr": {"low": 1, "high": 2, "grid": True}, "decay": [0, 1]})


def test_the_loss_breaks_a_tie_and_the_longest_divergence_is_the_least_bad():
    trials = [trial({}, None, steps=2), trial({}, 0.9, 0.5), trial({}, None, steps=9), trial({}, 0.9, 0.3)]

    assert best_first(trials, ACCURACY) == [trials[index] for index in (3, 1, 2, 0)]


@pytest.mark.parametrize(
    ("dimension", "best_first_values", "edge"),
    [
        (RATES, [0.03, 0.5], None),
        (RATES, [5, 9], "high"),
        (RATES, [1.5, 0.1], "high"),
        (RATES, [1.5, 5], None),
        (RATES, [2e-4, 0.1], "low"),
        (Range(low=0, high=1), [0.01, 0.5], None),
        ([0, 5e-4], [5e-4, 0], None),
        ([0.01, 0.1, 1], [1, 0.1], "high"),
        (["relu", "gelu", "tanh"], ["relu"], None),
    ],
)
def test_a_best_value_at_an_edge_is_warned_of(dimension, best_first_values, edge):
    ranked = [trial({"x": value}, 0.5) for value in best_first_values]

    warnings = list(search_warnings({"x": dimension}, ranked, "norm=none"))

    assert [f"at the {edge} edge" in each.message for each in warnings] == [True] * bool(edge)


@pytest.mark.parametrize(
    ("curve", "completed", "metric", "hopeless"),
    [
        ([0.5], [[0.8, 0.9, 0.9], [0.7, 0.8, 0.9]], ACCURACY, True),
        ([0.5], [[0.8, 0.9, 0.9], [0.7, 0.8, 0.9]], RMSE, False),
        ([0.8, 0.8], [[0.8, 0.9, 0.9], [0.7, 0.8, 0.9]], ACCURACY, True),
        ([0.1], [[0.8, 0.9, 0.9]], ACCURACY, False),
    ],
)
def test_a_trial_is_hopeless_behind_the_median_of_two_or_more(curve, completed, metric, hopeless):
    assert is_hopeless(curve, completed, metric) == hopeless


def test_a_very_short_trial_is_never_checked():
    assert [check_steps(steps) for steps in (3, 4, 10)] == [[], [1, 2, 3], [3, 5, 8]]
