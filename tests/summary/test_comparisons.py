import csv
import io
import itertools

import numpy as np
import pytest
from scipy import stats

from benchmarks.verdicts import WORLDS, finds_a_difference
from normlab.metrics import ACCURACY, RMSE
from normlab.records import Jackknife
from normlab.summary import summarize, to_csv
from tests.support.outcomes import scored_run

NORM, BATCH, LR = "network.norm", "training.batch_size", "training.optimizer.lr"
SPREAD = (-0.002, 0.0, 0.002)


def runs_of(paths, scores, metric=ACCURACY):
    """`scores` maps a point's values to its seeds' scores, or to their mean. None is a seed that failed."""
    ids = itertools.count(1)
    return [
        scored_run(
            next(ids),
            dict(zip(paths, point, strict=True)),
            score,
            score,
            seed=seed,
            metric=metric,
            status="failed" if score is None else "succeeded",
        )
        for place, (point, seeds) in enumerate(scores.items())
        for seed, score in enumerate(seeds if isinstance(seeds, list) else seeds + np.roll(SPREAD, place))
    ]


def runs_with_mistakes(samples, **mistakes):
    """For each norm, the samples that each seed gets wrong."""
    runs = []
    for norm, seeds in mistakes.items():
        for seed, wrong in enumerate(seeds):
            hits, groups = ~np.isin(np.arange(samples), wrong), np.arange(samples) % 30
            runs.append(run := scored_run(len(runs), {NORM: norm}, hits.mean(), hits.mean(), seed=seed))
            run.jackknife = Jackknife(
                samples=samples, scores=[hits[groups != each].mean() for each in range(30)]
            )
    return runs


def standings(comparison):
    return {each.label: each.standing for each in comparison.contenders}


def test_norms_are_compared_at_each_batch_size_and_each_at_its_best_learning_rate():
    scores = {
        ("batch_norm", 2, 0.03): 0.70,
        ("batch_norm", 2, 0.1): 0.60,
        ("group_norm", 2, 0.03): 0.65,
        ("group_norm", 2, 0.1): 0.85,
        ("batch_norm", 32, 0.03): 0.92,
        ("batch_norm", 32, 0.1): 0.93,
        ("group_norm", 32, 0.03): 0.929,
        ("group_norm", 32, 0.1): 0.5,
    }

    summary = summarize(runs_of([NORM, BATCH, LR], scores))

    small, large = summary.comparisons
    assert (small.condition, standings(small)) == ({BATCH: 2}, {"group_norm": "best", "batch_norm": "behind"})
    assert [each.chosen for each in small.contenders] == [{LR: 0.1}, {LR: 0.03}]
    assert standings(large) == {"batch_norm": "tied", "group_norm": "tied"}
    assert summary.verdict == (
        "At batch_size=2: group_norm is best, with 85.00% validation accuracy. "
        "batch_norm trails by 15.00 points. "
        "At batch_size=32: batch_norm and group_norm are tied for best; "
        "the first has 93.00% validation accuracy. "
        "The intervals cover the luck of the seeds, but not of the validation samples."
    )
    assert summary.items[summary.lead.leader].label == "norm=batch_norm, batch_size=32, lr=0.1"
    rows = list(csv.DictReader(io.StringIO(to_csv(summary))))
    assert [row["standing"] for row in rows] == ["behind", "", "", "tied", "", "best", "tied", ""]


@pytest.mark.parametrize(
    ("paths", "points", "labels"),
    [
        ([LR], [(0.1,), (0.3,)], [["lr=0.1", "lr=0.3"]]),
        ([BATCH, LR], itertools.product([2, 8], [0.1, 0.3]), [["batch_size=2", "batch_size=8"]]),
        (
            ["network.layers.1", BATCH],
            itertools.product(["none", "l2_norm"], [2, 8]),
            [["none", "l2_norm"]] * 2,
        ),
        (["norm", "width"], [("bn", 8), ("gn", 16)], [["norm=bn, width=8", "norm=gn, width=16"]]),
        (["dataset"], [("a",), ("b",)], [[""], [""]]),
    ],
)
def test_who_the_rivals_are(paths, points, labels):
    summary = summarize(runs_of(paths, {point: [0.5] for point in points}))

    assert [list(standings(each)) for each in summary.comparisons] == labels


def test_two_variants_without_a_record_of_the_samples_get_students_paired_interval():
    first, second = [3100.0, 3000, 3300], [3150.0, 3090, 3360]

    (comparison,) = summarize(runs_of([NORM], {("none",): second, ("l2_norm",): first}, RMSE)).comparisons

    assert comparison.contenders[1].ci95 == pytest.approx(
        stats.ttest_rel(second, first).confidence_interval()
    )
    assert standings(comparison) == {"l2_norm": "best", "none": "behind"}


def test_equal_seeds_leave_the_luck_of_the_samples():
    (item,) = summarize(runs_with_mistakes(270, batch_norm=[[7]] * 3)).items

    wilson = stats.binomtest(269, 270).proportion_ci(method="wilson")
    assert item.val_score.ci95 == pytest.approx((269 / 270, 269 / 270))
    assert item.val_interval == pytest.approx((wilson.low, 1), abs=0.005)


@pytest.mark.parametrize(("further", "standing"), [(3, "tied"), (30, "behind")])
def test_the_same_few_samples_in_every_seed_settle_nothing(further, standing):
    runs = runs_with_mistakes(900, batch_norm=[range(200)] * 3, none=[range(200 + further)] * 3)

    (comparison,) = summarize(runs).comparisons

    assert comparison.covers_samples
    assert standings(comparison)["none"] == standing


def test_a_wide_gap_that_two_seeds_cannot_prove_is_no_tie():
    scores = {("batch_norm",): [0.983, 0.985], ("none",): [0.503, 0.772]}

    (comparison,) = summarize(runs_of([NORM], scores)).comparisons

    assert standings(comparison) == {"batch_norm": "unclear", "none": "unclear"}


def test_an_erratic_variant_is_not_called_tied_and_does_not_blur_the_others():
    scores = {("batch_norm",): 0.9, ("group_norm",): 0.85, ("none",): 0.8, ("l2_norm",): [0.88, 0.1, 0.87]}

    (comparison,) = summarize(runs_of([NORM], scores)).comparisons

    assert list(standings(comparison).values()) == ["unclear", "behind", "behind", "unclear"]
    assert "l2_norm trails by 28.33 points, with seeds too few or too far apart" in comparison.verdict


def test_a_healthy_variant_is_preferred_to_a_sick_one_that_it_ties_with():
    runs = runs_of([NORM], {("batch_norm",): 0.901, ("group_norm",): 0.9})
    runs[0].health = "warning"

    (comparison,) = summarize(runs).comparisons

    assert comparison.choice.label == "group_norm"
    assert comparison.verdict.endswith("Prefer group_norm, since batch_norm has a problem in its diagnosis.")


def test_a_learning_rate_at_which_seeds_fail_is_not_chosen_on_its_survivors():
    scores = {("none", 0.1): 0.8, ("none", 1): [0.9, None, None], ("l2_norm", 0.1): 0.7, ("l2_norm", 1): 0.6}

    assert summarize(runs_of([NORM, LR], scores)).comparisons[0].choice.chosen == {LR: 0.1}


def test_the_only_score_is_not_the_best():
    (comparison,) = summarize(runs_of([NORM], {("none",): [None], ("l2_norm",): 0.4})).comparisons

    assert (standings(comparison), comparison.recommended) == ({"l2_norm": "alone", "none": "unscored"}, None)


@pytest.mark.parametrize(
    "name", [name for name, world in WORLDS.items() if world.variants == 2 and world.seeds < 5]
)
def test_equally_good_variants_are_seldom_declared_different(name):
    random, repeats = np.random.default_rng(1), 200

    false = sum(finds_a_difference(WORLDS[name].summary(random)) for _ in range(repeats))

    assert false <= stats.binom.isf(0.05, repeats, 0.05)
