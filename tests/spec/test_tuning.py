import pytest

from normlab.limits import Limits
from normlab.spec.layers import Conv
from tests.spec.planning import faults, plan, plan_text

LR = "training.optimizer.lr"


def test_a_tuned_point_has_one_run_for_each_seed_and_only_swept_parameters():
    planned = plan_text("""
        dataset: digits
        network: {preset: mlp}
        sweep:
          network.norm: [batch_norm, group_norm]
        tune:
          training.optimizer.lr: {low: 1e-4, high: 10, log: true}
          training.optimizer.weight_decay: [0, 5e-4]
        seeds: [3, 4]
    """)

    assert [(run.point, run.parameters["network.norm"], run.seed) for run in planned.runs] == [
        (0, "batch_norm", 3),
        (0, "batch_norm", 4),
        (1, "group_norm", 3),
        (1, "group_norm", 4),
    ]
    assert all(len(run.parameters) == 1 and not run.spec.tune for run in planned.runs)
    assert planned.spec.tune[LR].at(0.4) == pytest.approx(0.01)
    assert planned.spec.tune[LR].position_of(0.01) == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("fields", "place", "words"),
    [
        ({"tune": {LR: {"low": 1, "high": 0.1}}}, f"tune.{LR}", "low must be less than high"),
        ({"tune": {LR: {"low": 0, "high": 1, "log": True}}}, f"tune.{LR}", "cannot reach 0"),
        ({"tune": {LR: {"min": 0, "high": 1}}}, f"tune.{LR}.min", "did you mean 'low'"),
        ({"tune": {LR: {"low": 0}}}, f"tune.{LR}.high", "is required"),
        ({"tune": {LR: 0.1}}, f"tune.{LR}", "must be a range"),
        ({"tune": {LR: []}}, f"tune.{LR}", "must be a range"),
        ({"tune": {LR: [0.1, 0.1]}}, f"tune.{LR}", "listed twice"),
        ({"tune": {LR: [0.1, -1]}}, LR, "-1"),
        ({"tune": {"training.batch_size": {"low": 2, "high": 5000}}}, "training.batch_size", "5000 is more"),
        ({"tune": {"training.optimizer.rate": [1]}}, "training.optimizer.rate", "unknown key"),
        ({"tune": {"dataset": ["digits"]}}, "tune.dataset", "cannot be tuned"),
        ({"tune": {"training.metric": ["auc", "f1"]}}, "tune.training.metric", "cannot be tuned"),
        ({"tune": {LR: [1]}, "sweep": {LR: [1, 2]}}, f"tune.{LR}", "either sweep it or tune it"),
        ({"tune": {LR: [1]}, "sweep": {"trials": [1, 2]}}, "sweep.trials", "tuned alike"),
        ({"trials": 3}, "trials", "nothing to try"),
        (
            {"tune": {LR: [1]}, "trials": 6, "limits": Limits(max_runs_per_experiment=5)},
            "trials",
            "may have 5",
        ),
    ],
)
def test_a_search_that_cannot_work_is_refused(fields, place, words):
    (fault,) = faults(**fields)

    assert fault.place == place
    assert words in fault.message


@pytest.mark.parametrize(("high", "warned"), [(0.2, False), (2e-4, True)])
def test_a_warning_counts_only_if_no_tuned_value_avoids_it(high, warned):
    warnings = plan(tune={"network.norm.momentum": {"low": 1e-4, "high": high}}).warnings

    assert [warning.place for warning in warnings] == ["network.norm.momentum"] * warned


@pytest.mark.parametrize(
    ("norm", "bias", "expected"),
    [
        ("l2_norm", True, True),
        ("l2_norm", None, False),
        ("l2_norm", "auto", False),
        ("normalize_scale", "auto", False),
        ("none", "auto", True),
        ("none", False, False),
        ("batch_norm", "auto", False),
        ("batch_norm", True, True),
    ],
)
def test_a_presets_bias_reaches_every_convolution_and_the_bad_one_is_warned_of(norm, bias, expected):
    planned = plan(network={"norm": norm, "preset": {"type": "resnet", "depth": 8, "bias": bias}})

    layers = [each.layer for each in planned.runs[0].network.walk()]
    assert [layer.bias for layer in layers if isinstance(layer, Conv)] == [expected] * 9
    assert layers[-1].bias
    is_bad = norm == "l2_norm" and expected
    assert [warning.place for warning in planned.warnings] == ["network.preset.bias"] * is_bad


@pytest.mark.parametrize(
    ("shortcut_bias", "places"), [(None, ["network.layers.2.shortcut_bias"]), (False, [])]
)
def test_a_residual_blocks_shortcut_can_go_without_a_bias(shortcut_bias, places):
    body = [{"type": "conv", "channels": 8, "bias": False}, "l2_norm"]
    block = {"type": "residual", "layers": body, "shortcut_bias": shortcut_bias}

    planned = plan(
        network={"layers": [{"type": "conv", "channels": 4}, "l2_norm", block, "flatten", "linear"]}
    )

    assert [warning.place for warning in planned.warnings] == places
