"""The range of learning rates in which a variant trains, and the sweeps that `compare` makes to find it."""

import itertools
import random

import pytest

from normlab.comparison import summarize, to_csv
from normlab.comparison.tuning.trials import Trial, TrialResult
from normlab.errors import Invalid
from normlab.limits import Limits
from normlab.records import SplitScores
from normlab.scores.metrics import LOSS
from normlab.spec import DataFacts, plan_experiment
from normlab.spec.combinations import combinations, count_combinations
from normlab.spec.comparison import candidate_norms, comparison_spec
from normlab.spec.patch import patch_experiment
from tests.support.outcomes import scored_run

RATES = [0.001, 0.01, 0.1, 1]
TEXT = DataFacts(
    (1,), (1,), 3, 90_000, "text", tuple("abc"), (9, 9, 90), held_out_rows=10_000, val_rows=5000, kind="text"
)
SERIES = DataFacts(
    (2, 48), (2, 48), 0, 900, "forecast", held_out_rows=200, val_rows=100, kind="series", horizon=6
)
SIGNALS = DataFacts(
    (1, 50),
    (1, 50),
    2,
    90,
    class_names=("a", "b"),
    class_counts=(60, 60),
    held_out_rows=30,
    val_rows=15,
    kind="signal",
    has_padding=True,
)


def summary_of(losses, pruned=()):
    """The baseline's loss is 3, and None is a trial that diverged."""
    runs, trials = [], {}
    for point, (name, each) in enumerate(losses.items()):
        best = min(filter(None, each))
        for seed, luck in enumerate((-0.01, 0, 0.01)[:: (-1) ** point]):
            runs.append(
                run := scored_run(len(runs) + 1, {"norm": name}, best + luck, best, metric=LOSS, seed=seed)
            )
            run.point, run.results.baseline = point, SplitScores(val={"loss": 3}, test={"loss": 3})
        outcomes = ("pruned" if loss in pruned else "completed" if loss else "diverged" for loss in each)
        trials[point] = [
            Trial(
                run_id=9,
                values={"lr": rate},
                status="succeeded",
                steps=9,
                result=TrialResult(outcome=outcome, score=loss),
            )
            for rate, loss, outcome in zip(RATES, each, outcomes, strict=True)
        ]
    return summarize(runs, trials)


def ranges(summary):
    return {
        each.label[5:]: each.trains_at and str(each.trains_at) for each in summary.comparisons[0].contenders
    }


def test_a_variant_trains_where_it_gets_most_of_the_leaders_gain():
    summary = summary_of(
        {
            "wide": [1.3, 1.0, 1.1, 1.39],
            "narrow": [1.41, 1.1, 1.2, None],
            "broken": [1.3, 2.9, 1.2, 2.9],
            "weak": [2.5, 2.0, 2.5, 2.9],
        }
    )
    assert ranges(summary) == {
        "wide": "≤0.001 to ≥1",
        "narrow": "0.01 to 0.1",
        "broken": "only 0.1",
        "weak": "none",
    }
    assert to_csv(summary).splitlines()[0].count("trains_from_lr,trains_to_lr") == 1


def test_a_tie_goes_to_the_variant_with_a_far_wider_range():
    (comparison,) = summary_of({"touchy": [1.2, 1.0, 2, 2], "steady": [1.2, 1.001, 1.2, 2]}).comparisons
    assert (comparison.headline, comparison.reasons) == ("Use norm=steady", ["learning_rates"])


def test_a_pruned_trial_leaves_the_range_untold():
    assert ranges(summary_of({"a": [1.3, 1.0, 1.1, 2.5], "b": [1.1] * 4}, pruned=[2.5])) == {
        "a": None,
        "b": "≤0.001 to ≥1",
    }


@pytest.mark.parametrize("seed", range(20))
def test_paths_that_go_one_at_a_time_never_change_together(seed):
    draw = random.Random(seed)
    sweep = {path: list(range(draw.randint(1, 4))) for path in "abcd"}
    apart = draw.sample("abcd", draw.randint(0, 4))
    every = (dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values()))
    expected = [point for point in every if sum(point[path] > 0 for path in apart) <= 1]
    assert sorted(combinations(sweep, apart), key=lambda point: list(point.values())) == expected
    assert count_combinations(sweep, apart) == len(expected)


def test_only_a_swept_path_goes_one_at_a_time():
    with pytest.raises(Invalid, match="b is not swept"):
        count_combinations({"a": [1]}, ["a", "b"])
    document = {"sweep": {"a": [1], "b": [1]}, "one_at_a_time": ["a", "b"]}
    assert patch_experiment(document, {"a": 1})["one_at_a_time"] == ["b"]
    assert patch_experiment(document, {"sweep": {"a": [2]}})["one_at_a_time"] == ["a"]


@pytest.mark.parametrize(
    ("facts", "paths", "variants"),
    [
        (TEXT, {"norm", "placement", "qk_norm"}, (3 + 3) * 2),
        (SERIES, {"norm", "input_norm"}, 4 + 3),
        (SIGNALS, {"norm"}, 9),
    ],
)
def test_the_comparison_of_each_kind_of_sequence_can_be_planned(facts, paths, variants):
    document = comparison_spec("data", facts, [], None, None)
    document["sweep"]["network.norm"] = [
        each for each in candidate_norms(facts, None) if each != "online_batch_norm"
    ]
    planned = plan_experiment(document, lambda _: facts, Limits())
    assert {path.rpartition(".")[2] for path in planned.runs[0].parameters} == paths
    assert (len({run.point for run in planned.runs}), planned.warnings) == (variants, [])
