"""What the probes measure, against plain float64 arithmetic, and that they leave a run alone."""

import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from normlab.diagnosis import Measurements, diagnose
from normlab.diagnosis.measuring.edits import load_statistics
from normlab.diagnosis.measuring.moments import ChannelMoments
from normlab.diagnosis.measuring.order import dispersion
from normlab.diagnosis.measuring.recorder import Recorder
from normlab.diagnosis.measuring.splits import shuffled
from normlab_workers import protocol
from normlab_workers.models.network import build_network
from normlab_workers.training.examination import (
    affordable_samples,
    examine,
    examine_divergence,
    planned_norms,
    windows,
)
from normlab_workers.training.setup import Setup
from tests.diagnosis.specs import FUSED, HIDDEN, MLP, document
from tests.training.runs import run_here

NORMS = [
    {"type": "batch_norm"},
    {"type": "batch_norm", "ghost_batch_size": 4, "momentum": None},
    {"type": "batch_norm", "frozen": True},
    {"type": "batch_norm", "affine": False, "track_running_stats": False},
    {"type": "online_batch_norm"},
    {"type": "normalize_scale"},
    {"type": "group_norm", "groups": 2},
]


class Bench:
    """A network and a plain training loop, with the probes at hand."""

    def __init__(self, lab, patch=None, layers=FUSED):
        self.spec = lab.spec(document(patch, layers))
        self.setup = Setup(lab.command(self.spec), torch.device("cpu"))
        self.train, self.val, self.plan = self.setup.batches.split, self.setup.val, self.setup.plan
        torch.manual_seed(0)
        self.model = build_network(self.plan, self.setup.dataset.manifest)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)

    def batch(self, step):
        return self.train.take(torch.arange(32) + 32 * (step % 38))

    def step(self, step):
        inputs, labels = self.batch(step)
        with torch.autocast("cpu", enabled=self.spec.training.precision == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(self.model(inputs), labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def trained(self, steps=40):
        for step in range(steps):
            self.step(step)
        return self

    def examine(self):
        """The measurements, and the model with precise statistics."""
        result = examine(self.setup, self.model, 40, lambda: None)
        recalibrated = copy.deepcopy(self.model).eval()
        with torch.no_grad():
            load_statistics(result.statistics.get("precise", {}), recalibrated)
        return SimpleNamespace(measurements=result.measurements, recalibrated=recalibrated)


def everything(split):
    return split.take(torch.arange(len(split)))


def inputs_of(model, name, x):
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(x)
    return seen[0].detach().double()


def channel_moments(x):
    variance, mean = torch.var_mean(x.transpose(0, 1).flatten(1), dim=1)
    return mean.numpy(), variance.numpy()


def score(model, inputs, labels):
    return (model(inputs).argmax(1) == labels).double().mean().item()


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("norm", NORMS, ids=str)
def test_measuring_changes_no_weight_buffer_or_random_state(lab, norm, precision):
    patch = {"network.norm": norm, "training.precision": precision}
    untouched = Bench(lab, patch).trained(4)
    expected_random_state = torch.get_rng_state()

    bench = Bench(lab, patch)
    recorder = Recorder(planned_norms(bench.model, bench.plan), total_steps=4)
    recorder.initial(bench.model, bench.batch(0)[0])
    for step in range(4):
        with recorder.watching(step + 1):
            bench.step(step)
        recorder.snapshot()
        if step == 1:
            bench.examine()
            examine_divergence(bench.setup, bench.model, bench.batch(0)[0], step)

    torch.testing.assert_close(bench.model.state_dict(), untouched.model.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), expected_random_state)
    assert all(module.training and not module._forward_pre_hooks for module in bench.model.modules())


@pytest.mark.parametrize("norm", ["batch_norm", "online_batch_norm"])
def test_true_statistics_are_what_each_layer_of_the_recalibrated_model_sees(lab, norm):
    bench = Bench(lab, {"network.norm": norm}).trained()
    result = bench.examine()
    assert [layer.layer for layer in result.measurements.layers] == ["1", "4.body.1", "4.shortcut.1", "9"]
    for layer in result.measurements.layers:
        mean, variance = channel_moments(
            inputs_of(result.recalibrated, layer.layer, everything(bench.train)[0])
        )
        # All but two of the rows are measured, and early chunks pass through estimates from fewer.
        assert np.abs((layer.true_mean - mean) / np.sqrt(variance)).max() < 0.03
        assert layer.true_var == pytest.approx(variance, rel=0.03)
        assert result.recalibrated.get_submodule(layer.layer).running_var.tolist() == layer.true_var
        assert bench.model.get_submodule(layer.layer).running_var.tolist() == layer.running_var


@pytest.mark.parametrize(
    ("patch", "together"),
    [
        ({"training.batch_size": 10}, 10),
        ({"training.batch_size": 10, "network.norm.ghost_batch_size": 2}, 2),
        ({"training.batch_size": 10, "resources.ranks": 2}, 5),
        ({"training.batch_size": 10, "resources.ranks": 2, "network.norm.statistics_group_size": 0}, 10),
        ({"training.batch_size": 10, "network.norm": "online_batch_norm"}, 10),
    ],
)
def test_the_three_accuracies_match_plain_loops(lab, patch, together):
    bench = Bench(lab, patch, MLP)
    trained = Bench(lab, {"network.norm.type": bench.spec.network.norm.type}, MLP).trained(10)
    bench.model.load_state_dict(trained.model.state_dict())
    result = bench.examine()
    inputs, labels = bench.val.take(shuffled(len(bench.val)))
    in_train_mode = trained.model
    running = score(copy.deepcopy(in_train_mode).eval(), inputs, labels)
    batches = zip(inputs.split(together), labels.split(together), strict=True)

    accuracy = diagnose(bench.spec, result.measurements).scores
    assert accuracy.running == pytest.approx(running)
    assert accuracy.precise == pytest.approx(score(result.recalibrated, inputs, labels))
    assert accuracy.batch == pytest.approx(np.mean([score(in_train_mode, *batch) for batch in batches]))


def refs_of(lab, patch):
    run = run_here(lab.command(lab.spec(document({"training.steps": 40} | patch))))
    return {ref for event in run.of(protocol.CheckpointWritten) for ref in event.refs}


def test_only_shifted_validation_data_gets_an_adapted_checkpoint(lab):
    run = run_here(lab.command(lab.spec(document({"dataset": "digits-washed"}))))
    adapted, last = (run.checkpoint(ref).scores.val_accuracy for ref in ("adapted", "last"))
    assert adapted > max(0.9, last + 0.2)
    assert refs_of(lab, {}) == {"best", "last", "recalibrated"}


def test_frozen_layers_keep_their_statistics(lab):
    mixed = ["flatten", HIDDEN, {"type": "batch_norm", "frozen": True}, "relu", HIDDEN, "norm", "linear"]
    recalibrated = Bench(lab, layers=mixed).trained(5).examine().recalibrated
    assert recalibrated.get_submodule("2").running_var.tolist() == [1] * 32
    assert refs_of(lab, {"network.norm.frozen": True}) == {"best", "last"}


def test_without_running_statistics_there_is_one_accuracy(lab):
    bench = Bench(lab, {"network.norm": "layer_norm"}).trained(20)
    accuracy = diagnose(bench.spec, bench.examine().measurements).scores
    assert (accuracy.precise, accuracy.batch) == (None, None)
    assert refs_of(lab, {"network.norm": "layer_norm"}) == {"best", "last"}
    assert accuracy.running > 0.3


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=2, max_size=5),
    positions=st.sampled_from([(), (1, 1), (3, 2)]),
    offset=st.sampled_from([0, 1000]),
)
def test_moments_do_not_depend_on_how_the_samples_are_cut(sizes, positions, offset):
    x = torch.randn(sum(sizes), 3, *positions, generator=torch.Generator().manual_seed(0)) + offset
    moments = ChannelMoments()
    for batch in x.split(sizes):
        moments.add(batch)
    mean, variance = channel_moments(x.double().unsqueeze(-1))
    assert moments.mean.numpy() == pytest.approx(mean, abs=2e-4)
    assert moments.variance.numpy() == pytest.approx(variance, rel=2e-3)


def test_dispersion_is_one_for_shuffled_data_and_large_for_sorted():
    means = torch.randn(200, 32, 20, generator=torch.Generator().manual_seed(0))
    assert dispersion(means) == pytest.approx(1, abs=0.1)
    by_source = means + torch.arange(200).remainder(2).view(-1, 1, 1)
    assert dispersion(by_source) == pytest.approx(1 + 32 * 0.25, rel=0.1)
    assert dispersion(torch.ones(5, 4, 3)) == 1


@settings(derandomize=True)
@given(rows=st.integers(1, 5000), batch_size=st.integers(1, 300), limit=st.integers(128, 3000))
def test_windows_are_distinct_runs_of_rows_within_the_limit(rows, batch_size, limit):
    runs = windows(torch.arange(rows), batch_size, limit)
    assert 0.9 * min(rows, limit) <= len(runs.unique()) == runs.numel() <= limit
    assert (runs.diff() == 1).all()


def test_the_examination_takes_a_bounded_share_of_a_run():
    assert affordable_samples(samples_trained=80_000, multiply_adds=40_000_000) == 1000
    assert affordable_samples(samples_trained=10**9, multiply_adds=1000) == 10_000
    assert affordable_samples(samples_trained=100, multiply_adds=1000) == 2048


@pytest.mark.parametrize("total", [1, 7, 50, 51, 99, 12_345])
def test_about_fifty_steps_are_recorded_and_the_last_is_one(lab, total):
    bench = Bench(lab)
    recorder = Recorder(planned_norms(bench.model, bench.plan), total)
    due = [step for step in range(1, total + 1) if recorder.is_due(step)]
    assert (len(due), due[-1]) == (min(total, 50), total)


def test_the_recorded_gap_is_that_between_the_batch_and_the_running_values(lab):
    bench = Bench(lab, layers=FUSED).trained(3)
    norm, (inputs, _) = bench.model.get_submodule("1"), bench.batch(3)
    running_mean, running_var = norm.running_mean.numpy().copy(), norm.running_var.numpy() + norm.eps
    recorder = Recorder(planned_norms(bench.model, bench.plan), total_steps=1)
    with recorder.watching(1):
        mean, variance = channel_moments(inputs_of(bench.model, "1", inputs))
    series = recorder.snapshot()[0].series
    assert series["batch_mean_gap"] == pytest.approx(
        [np.mean(abs(mean - running_mean) / running_var**0.5)], rel=1e-4
    )
    assert series["batch_variance_gap"] == pytest.approx(
        [np.mean(abs(np.log(running_var / variance)))], rel=1e-3
    )
    assert series["running_mean"] == norm.running_mean.tolist()
    assert math.isnan(recorder.snapshot()[0].series["batch_mean_gap"][0])


@pytest.mark.parametrize(
    ("norm", "p", "dimensions", "weight"),
    [
        ({"type": "l2_norm"}, 2, (1, 2, 3), None),
        ({"type": "normalize_scale", "p": 1}, 1, 1, [8] * 8),
        (
            {"type": "normalize_scale", "size": [1, 8, 8], "scale": 3, "across_spatial": True},
            2,
            (1, 2, 3),
            [3] * 8,
        ),
    ],
)
def test_l2_layers_record_their_input_norms_and_scales(lab, norm, p, dimensions, weight):
    bench = Bench(lab, layers=[{"type": "conv", "channels": 8}, norm, "flatten", "linear"])
    inputs, _ = bench.batch(0)
    (layer,) = Recorder(planned_norms(bench.model, bench.plan), total_steps=1).initial(bench.model, inputs)
    norms = inputs_of(bench.model, "1", inputs).abs().pow(p).sum(dimensions).pow(1 / p)
    recorded = [layer.series[f"input_norm_{name}"][0] for name in ("min", "median", "max")]
    assert recorded == pytest.approx(np.quantile(norms, [0, 0.5, 1], method="lower").tolist(), rel=1e-5)
    assert layer.series.get("weight") == weight


@pytest.mark.parametrize(("value", "weights_finite"), [(math.nan, False), (3e38, True)])
def test_a_divergence_is_traced_to_its_first_layer(lab, value, weights_finite):
    bench = Bench(lab)
    torch.nn.init.constant_(bench.model.get_submodule("4.body.0").weight, value)
    measured = examine_divergence(bench.setup, bench.model, bench.batch(0)[0], step=7)
    stored = Measurements.model_validate_json(measured.model_dump_json())
    assert stored.divergence.model_dump() == {
        "step": 7,
        "layer": "4.body.0",
        "weights_finite": weights_finite,
    }


def test_every_series_of_a_real_run_has_a_finite_row_at_every_recorded_step(lab):
    run = run_here(lab.command(lab.spec(document({"training.steps": 60}, FUSED))), publish=False)
    recorded = run.of(protocol.StatisticsRecorded)
    assert (len(recorded), recorded[0].step, recorded[-1].step) == (51, 0, 60)
    for layer in (layer for event in recorded for layer in event.layers):
        assert set(layer.series) == {
            "running_mean",
            "running_var",
            "weight",
            "bias",
            "batch_mean_gap",
            "batch_variance_gap",
        }
        assert all(np.isfinite(row).all() for row in layer.series.values())
    final = [layer.series["running_var"] for layer in recorded[-1].layers]
    assert final == [layer.running_var for layer in run.outcome.measurements.layers]
