import csv
import io
import itertools

import numpy as np
import pytest
from scipy import stats

from benchmarks.verdicts import WORLDS, finds_a_difference
from normlab.comparison import RoleRequest, summarize, to_csv
from normlab.errors import Invalid
from normlab.records import Jackknife, SplitScores
from normlab.scores.metrics import ACCURACY, RMSE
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
        "At batch_size=2: Use group_norm. It is best: it reaches 85.00% validation accuracy with lr=0.1. "
        "Behind the leader: batch_norm by 15.00 points. "
        "At batch_size=32: Use group_norm. It reaches 92.90% validation accuracy with lr=0.03. "
        "It is tied for best with batch_norm: these runs cannot tell them apart. "
        "Of these, it is the simplest. "
        "The intervals cover the luck of the seeds, but not of the validation samples."
    )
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
        (
            ["norm", "placement"],
            itertools.product(["ln", "rms"], ["pre", "post"]),
            [[f"norm={norm}, placement={place}" for norm in ("ln", "rms") for place in ("pre", "post")]],
        ),
        (
            ["qk_norm", "per_device_train_batch_size"],
            itertools.product([False, True], [2, 8]),
            [["qk_norm=false", "qk_norm=true"]] * 2,
        ),
    ],
)
def test_what_is_compared(paths, points, labels):
    summary = summarize(runs_of(paths, {point: [0.5] for point in points}))

    assert [list(standings(each)) for each in summary.comparisons] == labels


def test_the_user_says_what_is_compared():
    runs = runs_of([NORM, BATCH], dict.fromkeys(itertools.product(["none", "l2_norm"], [2, 8]), 0.5))

    def labels(**roles):
        return [list(standings(each)) for each in summarize(runs, request=RoleRequest(**roles)).comparisons]

    assert labels(compare=["batch_size"], separate=[NORM]) == [["batch_size=2", "batch_size=8"]] * 2
    assert labels(best=["batch_size"]) == [["none", "l2_norm"]]
    with pytest.raises(Invalid, match=f"width does not name one parameter.*{BATCH}"):
        labels(compare=["width"])
    with pytest.raises(Invalid, match="one role"):
        labels(compare=["norm"], separate=[NORM])
    with pytest.raises(Invalid, match="other samples"):
        summarize(runs_of(["dataset"], {("a",): 0.5, ("b",): 0.6}), request=RoleRequest(compare=["dataset"]))


def test_the_verdict_says_that_a_run_lacks_data():
    runs = runs_of(["norm"], {("rms",): 0.9, ("layer",): 0.8})
    runs[0].missing = ["Its last records are still in the spool."]

    assert "1 run lacks data" in summarize(runs).verdict


def test_a_repeated_seed_is_one_sample():
    runs = runs_of(["norm"], {("rms",): [0.9037, 0.9038], ("layer",): [0.9, 0.9001]})
    for run in runs:
        run.seed = 0

    summary = summarize(runs)

    assert standings(summary.comparisons[0]) == {"norm=rms": "unclear", "norm=layer": "unclear"}
    assert (summary.items[0].val_score.mean, summary.items[0].val_score.std) == (pytest.approx(0.90375), None)
    assert "2 runs repeat another's seed" in summary.verdict


@pytest.mark.parametrize(
    ("cancelled", "words"),
    [
        ([("l2_norm", 0.1), ("l2_norm", 1)], "covers only 2 of 3 variants: there is no score for l2_norm"),
        ([("none", 1)], f"does not cover every value of {LR}"),
    ],
)
def test_nothing_is_best_while_part_of_the_sweep_never_ran(cancelled, words):
    means = {"batch_norm": 0.9, "none": 0.5, "l2_norm": 0.4}
    runs = runs_of(
        [NORM, LR], {(norm, lr): mean - lr / 10 for norm, mean in means.items() for lr in (0.1, 1)}
    )
    for run in runs:
        if tuple(run.parameters.values()) in cancelled:
            run.status = "cancelled"

    summary = summarize(runs)

    assert summary.verdict.startswith("So far, batch_norm leads.")
    assert words in summary.verdict
    row = next(csv.DictReader(io.StringIO(to_csv(summary))))
    assert (row["standing"], row["recommended"], row["comparison_complete"]) == ("leading", "False", "False")


@pytest.mark.parametrize(("test", "is_recommended"), [(0.48, False), (0.58, False), (0.65, True)])
def test_nothing_is_recommended_that_beats_the_baseline_only_by_luck(test, is_recommended):
    runs = runs_of([NORM], {("batch_norm",): 0.66, ("none",): 0.659})
    for run in runs:
        run.results.baseline = SplitScores(val={"accuracy": 0.5}, test={"accuracy": 0.5})
        run.results.scores.test["accuracy"], run.results.test_gain_error = test, 0.07

    (comparison,) = summarize(runs).comparisons

    assert (comparison.recommended is not None) == is_recommended
    assert comparison.headline == ("Use no normalization" if is_recommended else "Nothing to recommend")


@pytest.mark.parametrize("luckiest", ["online_batch_norm", "batch_norm", "rms_norm", "layer_norm"])
def test_luck_does_not_choose_among_ties(luckiest):
    memory = {"online_batch_norm": 1, "batch_norm": 1, "rms_norm": 3, "layer_norm": 2}
    runs = runs_of([NORM], {(norm,): 0.9 + 0.001 * (norm == luckiest) for norm in memory})
    for run in runs:
        run.results.activation_bytes = memory[run.parameters[NORM]]

    (comparison,) = summarize(runs).comparisons

    assert (comparison.choice.label, comparison.reasons) == ("layer_norm", ["simplicity", "memory"])
    assert "Of these, it is among the simplest and needs the least memory." in comparison.verdict


def test_a_simple_variant_that_is_probably_worse_is_no_tie():
    others = dict.fromkeys([("batch_norm",), ("l2_norm",), ("online_batch_norm",), ("normalize_scale",)], 0.9)

    (comparison,) = summarize(runs_of([NORM], others | {("none",): 0.893})).comparisons

    assert (standings(comparison)["none"], comparison.choice.label) == ("unclear", "batch_norm")


@pytest.mark.parametrize(
    ("samples", "both", "only_none", "only_batch_norm", "choice", "reason"),
    [
        (70, 2, 5, 1, "batch_norm", "is the likeliest to be best"),
        (70, 2, 4, 2, "none", "is the simplest"),  # Within the 68% margin.
        (700, 20, 9, 3, "none", "is the simplest"),  # Beyond it, but under 1% of the score.
    ],
)
def test_simplicity_outweighs_only_a_small_gap(samples, both, only_none, only_batch_norm, choice, reason):
    shared = list(range(both))
    runs = runs_with_mistakes(
        samples,
        batch_norm=[[*shared, *range(40, 40 + only_batch_norm)]] * 5,
        none=[[*shared, *range(50, 50 + only_none)]] * 5,
    )

    (comparison,) = summarize(runs).comparisons

    assert standings(comparison) == {"batch_norm": "tied", "none": "tied"}
    assert comparison.choice.label == choice
    assert comparison.verdict.endswith(f"Of these, it {reason}.")


def test_folds_get_nadeau_and_bengios_interval_and_a_fold_counts_once():
    first, second = np.array([30.0, 41, 35, 30]), np.array([33.0, 42, 39, 33])
    runs = runs_of([NORM], {("none",): second.tolist(), ("l2_norm",): first.tolist()}, RMSE)
    for run in runs:
        run.spec, run.results.val_samples = {"training": {"folds": 3}}, 40

    summary = summarize(runs)

    gaps = (second - first)[:3]
    margin = stats.t.isf(0.025, 2) * np.sqrt((1 / 3 + 1 / 2) * gaps.var(ddof=1))
    assert summary.comparisons[0].contenders[1].ci95 == pytest.approx(
        gaps.mean() + np.array([-margin, margin])
    )
    assert (summary.items[0].val_samples, summary.comparisons[0].covers_samples) == (120, True)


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
    assert item.val_score.ci95 == pytest.approx((wilson.low, 1), abs=0.005)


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
    assert "the seeds do not prove it: l2_norm by 28.33 points" in comparison.verdict


def test_a_healthy_variant_is_preferred_to_a_sick_one_that_it_ties_with():
    runs = runs_of([NORM], {("group_norm",): 0.901, ("batch_norm",): 0.9})
    runs[0].health = "warning"

    (comparison,) = summarize(runs).comparisons

    assert comparison.choice.label == "batch_norm"
    assert comparison.verdict.endswith("Of these, it is the healthiest.")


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


def test_an_erratic_variant_whose_seeds_agree_by_chance_is_not_declared_best():
    steady = {(f"norm {index}",): 0.9 for index in range(8)}

    (comparison,) = summarize(runs_of(["norm"], steady | {("lucky",): 0.909})).comparisons

    assert "behind" not in standings(comparison).values()
