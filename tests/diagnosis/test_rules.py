"""The rules on made-up measurements, where one signal can be moved at a time."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from normlab.diagnosis import Measurements, diagnose, signals
from normlab.diagnosis.costs import Cost
from normlab.diagnosis.measurements import Averaging, Divergence, LayerMeasurements, Order, Score
from normlab.diagnosis.rules.causes import health_of
from normlab.records import Scores
from normlab.scores.metrics import ACCURACY, RMSE
from normlab.service.scores import recommended_first
from normlab.service.store.tables import Checkpoint, Run
from normlab.spec import apply_patch
from tests.diagnosis.specs import document

ONES = [1.0, 1.0, 1.0, 1.0]
ZEROS = [0.0, 0.0, 0.0, 0.0]
USUAL = {"momentum": 0.1, "updates": 300, "samples_per_update": 64, "initial_variance": 1}


def layer(averaging=None, **changes):
    healthy = {
        "layer": "2",
        "place": "network.norm",
        "dropouts": [],
        "eps": 1e-5,
        "frozen": False,
        "averaging": Averaging(**USUAL | (averaging or {})),
        "batch_size": 64,
        "ghost_batches": False,
        "positions": 1,
        "weight": ONES,
        "bias": ZEROS,
        "rectified": True,
        **dict.fromkeys(["running_mean", "true_mean", "val_mean"], ZEROS),
        **dict.fromkeys(["running_var", "true_var", "val_var"], ONES),
        "mean_spread": 1,
        "variance_spread": 1.4,
    }
    return LayerMeasurements(**healthy | changes)


def measured(*layers, running=0.9, precise=0.9, batch=0.9, **changes):
    """As release 0.1.0 stored them."""
    healthy = {
        "format_version": 1,
        "accuracy": {"running": running, "precise": precise, "batch": batch},
        "adapted_accuracy": precise,
        "train_accuracy": precise,
        "steps": 300,
        "train_rows": 1218,
        "train_samples": 1218,
        "val_samples": 1000,
        "layers": layers,
        "order": Order(dispersion=1, window=64),
    }
    return Measurements(**healthy | changes)


@pytest.fixture(scope="module")
def findings(lab):
    return lambda measurements, patch=None: diagnose(lab.spec(document(patch)), measurements).findings


def test_signals_have_their_defined_values():
    off = layer(
        {"momentum": 0.5, "updates": 1},
        eps=0,
        running_mean=[1, -3, 0, 9],
        running_var=[8, 2, 4, 9],
        true_var=[4, 4, 4, 0],
    )
    assert signals.running_gap(off) == pytest.approx((2 / 3, 2 * math.log(2) / 3))
    assert signals.initial_share(off) == pytest.approx(0.5 / 4)
    assert signals.samples_remembered(layer()) == pytest.approx(19 * 64)
    assert signals.batch_jitter(layer(batch_size=4)) == 0.5


def test_a_suspicious_spec_alone_is_no_finding(findings):
    suspicious = {"network.norm.momentum": 0.99, "training.batch_size": 2, "training.shuffle": False}
    assert findings(measured(layer()), suspicious) == []


def test_nothing_measured_is_nothing_found(findings):
    assert findings(Measurements()) == []


@pytest.mark.parametrize(("running", "severity"), [(0.9, "info"), (0.86, "warning"), (0.7, "error")])
def test_severity_follows_the_cost(findings, running, severity):
    (finding,) = findings(measured(layer(running_mean=[0.5] * 4), running=running))
    assert (finding.code, finding.severity) == ("stale_statistics", severity)
    assert finding.evidence["cost"] == pytest.approx(0.9 - running)
    assert f"{running:.1%}" in finding.message


@pytest.mark.parametrize(
    ("mean", "words"), [(0.004, "are only slightly off."), (0.5, "are off: the mean by 0.50 standard")]
)
def test_a_costly_gap_is_never_worded_as_none(findings, mean, words):
    (finding,) = findings(measured(layer(running_mean=[mean] * 4), running=0.7))
    assert words in finding.message


def test_a_few_validation_samples_are_luck(findings):
    (finding,) = findings(measured(layer(running_mean=[0.5] * 4), running=0.8, val_samples=20))
    assert finding.severity == "info"


@pytest.mark.parametrize("parts", [2, 3, 4, 8, 20])
def test_what_chance_explains_is_students_interval_for_paired_parts(parts):
    before, after = ([math.sin(seed * part) + 5 for part in range(parts)] for seed in (1, 2))

    def score(values):
        others = [(sum(values) - value) / (parts - 1) for value in values]
        return Score(value=sum(values) / parts, replicates=others)

    scores = {"running": score(before), "precise": score(after)}
    cost = Cost(Measurements(metric=RMSE, scores=scores), "running", "precise")
    low, high = stats.ttest_rel(before, after).confidence_interval()
    assert (cost.gain, cost.chance) == pytest.approx(((low + high) / 2, (high - low) / 2), rel=0.02)


def test_one_odd_channel_is_no_alarm(findings):
    assert findings(measured(layer(running_mean=[1.2, 0, 0, 0]))) == []


def test_a_frozen_layer_is_not_stale(findings):
    assert (
        findings(
            measured(
                layer(
                    {"momentum": 0},
                    frozen=True,
                    batch_size=None,
                    true_mean=[0.2] * 4,
                    true_var=[9] * 4,
                    val_var=[9] * 4,
                )
            )
        )
        == []
    )


def test_the_same_gap_is_noise_or_lag_by_what_chance_explains(findings):
    gap = {"running_mean": [0.45] * 4}
    (lag,) = findings(measured(layer(**gap), running=0.8), {"training.schedule": "constant"})
    (noise,) = findings(measured(layer({"momentum": 0.5, "samples_per_update": 8}, **gap), running=0.8))
    (last_batch,) = findings(measured(layer({"momentum": 0.3}, **gap), running=0.8, last_batch_size=2))
    assert (lag.code, lag.fix) == ("stale_statistics", {"training.schedule": "cosine"})
    assert (noise.code, noise.fix) == ("noisy_statistics", {"network.norm.momentum": 0.04})
    assert (last_batch.code, last_batch.fix) == ("noisy_statistics", {"training.drop_last": True})


def test_a_short_run_gets_the_momentum_that_its_steps_need(findings):
    unfinished = layer({"updates": 12}, running_var=[0.35] * 4, true_var=[0.1] * 4, val_var=[0.1] * 4)
    (finding,) = findings(measured(unfinished, running=0.6))
    assert (1 - finding.fix["network.norm.momentum"]) ** 12 < 0.005


def test_echoes_of_the_root_cause_are_left_out(findings):
    echoing = layer(batch_size=2, running_var=[2] * 4)
    small = measured(echoing, running=0.35, precise=0.38, batch=0.2)
    assert [finding.code for finding in findings(small)] == ["batch_too_small"]
    small.order = Order(dispersion=30, window=16)
    assert [finding.code for finding in findings(small)] == ["batches_not_shuffled"]


def test_renormalization_is_advised_only_where_it_helps_and_is_not_in_use(findings):
    def is_advised(batch_size, patch=None):
        (finding,) = findings(measured(layer(batch_size=batch_size), batch=0.5), patch)
        return "renorm: true" in finding.model_dump_json()

    assert [is_advised(2), is_advised(4), is_advised(2, {"network.norm.renorm": True})] == [
        True,
        False,
        False,
    ]


def test_a_second_fault_is_no_echo(findings):
    also_slow = layer({"momentum": 0.0001}, batch_size=2, true_var=[0.1] * 4, val_var=[0.1] * 4)
    found = findings(measured(also_slow, running=0.2, precise=0.5, batch=0.3))
    assert [finding.code for finding in found] == ["batch_too_small", "stale_statistics"]


def test_small_batches_on_many_ranks_are_pooled(findings):
    split = measured(layer(batch_size=2), batch=0.5)
    (finding,) = findings(split, {"resources.ranks": 16, "training.batch_size": 32})
    assert finding.fix == {"network.norm.statistics_group_size": 0}


def test_a_larger_batch_does_not_starve_a_run_of_steps(findings):
    small = measured(layer(batch_size=2), batch=0.5, steps=609)
    (finding,) = findings(small, {"training.epochs": 1, "training.batch_size": 2})
    assert finding.fix == {"training.batch_size": 32, "training.steps": 609}


def test_a_tiny_validation_split_must_differ_by_more(findings):
    differing = layer(val_mean=[0.5] * 4)
    assert findings(measured(differing, val_samples=10)) == []
    assert [finding.code for finding in findings(measured(differing))] == ["validation_shift"]


def test_a_divergence_before_any_update_does_not_blame_the_learning_rate(findings):
    (finding,) = findings(Measurements(divergence=Divergence(step=1, layer="1")))
    assert (finding.code, finding.layer, finding.fix) == ("diverged", "1", None)


def test_the_patch_for_a_divergence_lowers_the_rate_that_the_batch_size_really_gave(lab):
    scaled = {"training.optimizer": {"lr": 1, "base_batch_size": 8}, "training.batch_size": 64}
    spec = lab.spec(apply_patch(document(), scaled))

    (finding,) = diagnose(spec, Measurements(divergence=Divergence(step=5))).findings

    assert (finding.evidence["lr"], finding.fix) == (8, {"training.optimizer.lr": 0.05 / 8})


def channels(*usual):
    return st.lists(st.sampled_from([*usual, math.inf, math.nan]), min_size=4, max_size=4)


MEANS, VARIANCES = channels(0, 0.5, -1e30), channels(0, 1e-9, 1e-4, 1, 5, 3e38)
LAYERS = st.builds(
    layer,
    st.fixed_dictionaries(
        {
            "momentum": st.sampled_from([0, 1e-9, 0.1, 0.9, 1]),
            "updates": st.sampled_from([0, 1, 10**9]),
            "initial_variance": st.sampled_from([0, 1]),
        }
    ),
    batch_size=st.sampled_from([2, 64]),
    mean_spread=st.sampled_from([0, 1, math.nan]),
    **dict.fromkeys(["running_mean", "true_mean", "val_mean", "weight", "bias"], MEANS),
    **dict.fromkeys(["running_var", "true_var", "val_var"], VARIANCES),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(layers=st.lists(LAYERS, max_size=2), running=st.sampled_from([0, 0.9, 1]), diverged=st.booleans())
def test_any_measurements_give_a_diagnosis_whose_patches_validate(lab, layers, running, diverged):
    spec = lab.spec(document())
    measurements = measured(*layers, running=running)
    if diverged:
        measurements = Measurements(layers=layers, divergence=Divergence(step=5))
    diagnosis = diagnose(spec, Measurements.model_validate_json(measurements.model_dump_json()))
    json.loads(diagnosis.model_dump_json(), parse_constant=pytest.fail)
    for finding in diagnosis.findings:
        if finding.fix:
            lab.spec(apply_patch(spec.model_dump(mode="json"), finding.fix))


@pytest.mark.parametrize(
    ("momentum", "running", "severity", "advice"),
    [
        (0.1, 0.87, "info", "catch up"),
        (0.1, 0.83, "warning", "catch up"),
        (0.03, 0.87, "warning", "raise the"),
        (0.9, 0.87, "warning", "Lower the"),
    ],
)
def test_a_slight_lag_is_no_warning_unless_a_setting_is_at_fault(
    findings, momentum, running, severity, advice
):
    lagging = measured(layer({"momentum": momentum}, running_mean=[0.5] * 4), running=running)
    for score in lagging.scores.values():
        score.replicates = [score.value] * 20
    (finding,) = findings(lagging)
    assert finding.severity == severity
    assert advice in finding.message


@pytest.mark.parametrize(("running", "recommended"), [(0.87, "recalibrated"), (0.895, "best")])
def test_a_healthy_run_whose_statistics_lag_hands_out_fresh_ones(running, recommended):
    lagging = measured(layer(running_mean=[0.5] * 4), running=running)
    for score in lagging.scores.values():
        score.replicates = [score.value] * 20
    run = Run(kind="trained", metric=ACCURACY, health=health_of(lagging), measurements=lagging)
    checkpoints = [
        Checkpoint(ref=ref, scores=Scores(val={"accuracy": accuracy}))
        for ref, accuracy in {"last": running, "best": running, "recalibrated": 0.9, "adapted": 1}.items()
    ]
    assert (run.health, recommended_first(run, checkpoints)[0].ref) == ("healthy", recommended)


@pytest.mark.parametrize(
    ("right", "samples", "loss_ratio", "severities"),
    [
        (53, 90, 0.93, ["warning"]),  # noise, with some luck
        (15, 27, 0.0001, ["warning"]),  # noise, learnt by heart
        (53, 90, 1.0, ["error"]),
        (510, 1000, 0.5, ["error"]),
        (590, 1000, 0.93, []),
        (6, 6, 0.01, []),  # too few to prove anything, but all right
    ],
)
def test_a_lead_over_a_constant_that_chance_explains_is_no_learning(
    findings, right, samples, loss_ratio, severities
):
    def score(hits):
        others = [np.delete(hits, part).mean() for part in np.array_split(range(samples), min(samples, 20))]
        return Score(value=hits.mean(), replicates=others)

    random = np.random.default_rng(0)
    scores = {
        trial: score(random.permutation(samples) < count)
        for trial, count in (("running", right), ("baseline", samples // 2))
    }
    found = findings(Measurements(scores=scores, steps=300, val_samples=samples, loss_ratio=loss_ratio))
    assert [(each.code, each.severity) for each in found] == [("did_not_learn", each) for each in severities]


@pytest.mark.parametrize(("adapted", "also"), [(0.9, []), (0.5, ["did_not_learn"])])
def test_a_shift_explains_a_useless_model_only_if_adapting_makes_it_useful(findings, adapted, also):
    shifted = measured(layer(val_mean=[2] * 4), running=0.3, precise=0.3, batch=0.3, adapted_accuracy=adapted)
    shifted.scores["baseline"] = Score(value=0.5)
    assert [each.code for each in findings(shifted)] == ["validation_shift", *also]


def test_a_low_momentum_is_not_to_be_lowered(findings):
    (finding,) = findings(measured(layer({"momentum": 0.05}, running_mean=[0.01] * 4), running=0.7))
    assert (finding.code, finding.fix) == ("noisy_statistics", None)
    assert "Lower" not in finding.message


def test_small_batches_of_large_images_are_no_warning_where_eval_mode_loses_nothing(findings):
    u_net = [layer(batch_size=2, positions=256, mean_spread=spread) for spread in (0.2, 0.3, 0.7)]
    (finding,) = findings(measured(*u_net, batch=0.85, steps=0))
    assert (finding.code, finding.severity) == ("batch_too_small", "info")
    assert "Only training with larger batches shows" in finding.message
