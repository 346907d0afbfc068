"""A run in a stack ends with the bits that it has alone, whatever happens to the others."""

import math
import random
from functools import partial

import numpy as np
import pytest
import torch

from normlab_workers import protocol
from normlab_workers.training.stacking import layers, stack
from tests.datasets.prepared import from_arrays
from tests.support.specs import MLP
from tests.training.runs import CONVNET, assert_same_run, make_command, run_here, run_stacked, statistics_at

NETWORKS = {
    "resnet": {"preset": {"type": "resnet", "depth": 8, "width": 8}},
    "dropout": {"layers": [*MLP[:-1], "gelu", {"type": "dropout", "p": 0.3}, "linear"]},
    "ghost batches": {"layers": CONVNET, "norm": {"type": "batch_norm", "ghost_batch_size": 2}},
    "online": {"layers": CONVNET, "norm": "online_batch_norm"},
    "group": {"layers": CONVNET, "norm": {"type": "group_norm", "groups": 2}},
    "layer": {"layers": CONVNET, "norm": "layer_norm"},
    "frozen": {"layers": CONVNET, "freeze": ["0", "1"]},
    "scale": {"layers": CONVNET, "norm": "normalize_scale"},
}
STEPS = 72


@pytest.fixture
def widths(monkeypatch):
    """The number of runs in each stacked step."""
    seen, step = [], stack.Stack._step

    def counting(self, *arguments):
        seen.append(len(self.members))
        return step(self, *arguments)

    monkeypatch.setattr(stack.Stack, "_step", counting)
    return seen


def variant(network, seed, **training):
    """Seeds 0 and 1 share an optimizer, and so do 2 and 3."""
    pair = seed // 2
    optimizer = {
        "type": "sgd" if pair % 2 else "adamw",
        "lr": 0.01 / (pair + 1),
        "norm_weight_decay": pair / 100,
    }
    training = {"steps": STEPS, "batch_size": 8, "optimizer": optimizer} | training
    return {"network": network, "training": training, "seeds": [seed]}


def assert_as_alone(make, patches, runs):
    for patch, run in zip(patches, runs, strict=True):
        assert_same_run(run, run_here(make(patch)))


@pytest.mark.parametrize("name", NETWORKS)
def test_each_run_has_the_bits_of_its_lone_twin(command, widths, name):
    patches = [variant(NETWORKS[name], seed) for seed in range(3)]
    runs = run_stacked([command(patch) for patch in patches])
    assert widths == [3] * (STEPS - 1)
    assert_as_alone(command, patches[1:], runs[1:])  # One shares its update, and one does not.


@pytest.mark.parametrize("seed", range(2))
def test_so_it_has_at_any_width_batch_size_and_length(table, tmp_path, widths, seed):
    def make(patch):
        return make_command(table, tmp_path, patch)

    draw = random.Random(seed)
    network = {"preset": {"type": "mlp", "hidden_channels": [draw.randint(2, 70) for _ in range(2)]}}
    shared = {"batch_size": draw.randint(2, 150), "drop_last": False}
    patches = [
        variant(
            network,
            index,
            steps=draw.randint(80, 140),
            label_smoothing=seed % 2 / 10,
            clip_grad_norm=1,
            **shared,
        )
        for index in range(draw.randint(3, 7))
    ]
    runs = run_stacked([make(patch) for patch in patches])
    assert max(widths) == len(patches) > min(widths)
    assert_as_alone(make, patches, runs)


def test_so_it_has_in_long_stretches_of_augmented_batches(command, monkeypatch):
    monkeypatch.setattr(stack, "STRETCH_SECONDS", math.inf)
    training = {"steps": 430, "batch_size": 16, "random_crop": {"padding": 1}, "random_horizontal_flip": {}}
    patches = [variant({"layers": MLP}, seed, **training) for seed in range(2)]
    runs = run_stacked([command(patch) for patch in patches])
    monkeypatch.setattr(stack, "STRETCH_SECONDS", 0)
    cut_short = run_stacked([command(patch) for patch in patches])
    assert_as_alone(command, patches[1:], runs[1:])
    assert_same_run(cut_short[1], runs[1])


def test_so_it_has_when_it_predicts_a_quantity(tmp_path, widths):
    values = np.random.default_rng(0).normal(5, 2, size=(200, 3)).astype(np.float32)
    from_arrays(tmp_path, x=values, y=values.prod(1))
    make = partial(make_command, tmp_path, tmp_path)
    patches = [variant({"layers": MLP}, seed) for seed in range(2)]
    runs = run_stacked([make(patch) for patch in patches])
    assert set(widths) == {2}
    assert_as_alone(make, patches[1:], runs[1:])


def test_one_that_diverges_one_that_fails_and_one_that_is_paused_leave_the_rest_alone(command, widths):
    def pause_the_third(member, event, channel):
        if member == 2 and statistics_at(40)(event):
            channel.stop = protocol.Stop(resumable=True)

    patches = [variant(NETWORKS["dropout"], seed) for seed in range(5)]
    patches[0]["training"]["optimizer"]["lr"] = 1e12
    commands = [command(patch) for patch in patches]
    commands[1].work_folder.rmdir()
    diverged, failed, paused, *others = run_stacked(commands, pause_the_third)

    assert diverged.outcome.model_dump_json() == run_here(command(patches[0])).outcome.model_dump_json()
    assert (diverged.outcome.code, failed.outcome.code) == ("diverged", "internal")
    state = paused.of(protocol.StateSaved)[-1]
    rest, _ = run_stacked([command(patches[2], resume=state.folder), command(patches[3])])
    assert set(widths) == {5, 4, 3, 2}
    assert_as_alone(command, patches[2:], [paused.resumed(state, rest), *others])


def test_a_run_and_a_trial_share_an_update_although_only_the_run_is_watched(command):
    patches = [variant({"layers": MLP}, seed, steps=200) for seed in range(2)]
    trials = [
        command(patches[1]).model_copy(update={"trial": protocol.TrialOrders(completed_curves=[])})
        for _ in "ab"
    ]
    run, trial = run_stacked([command(patches[0]), trials[0]])
    assert trial.points("train/loss") == run_here(trials[1]).points("train/loss")
    assert_as_alone(command, patches[:1], [run])


def test_a_layer_that_rounds_differently_when_wide_is_left_narrow(command, widths, monkeypatch):
    def off_by_a_bit(layer, x):
        return wide_forward(layer, x) * (1 + torch.finfo().eps)

    wide_forward = layers.WideLinear.forward
    monkeypatch.setattr(layers.WideLinear, "forward", off_by_a_bit)
    monkeypatch.setattr(stack, "_WIDENABLE", {})
    patches = [variant({"layers": MLP}, seed) for seed in range(2)]
    runs = run_stacked([command(patch) for patch in patches])
    assert set(widths) == {2}
    assert_as_alone(command, patches, runs)


def test_networks_that_cannot_be_stacked_step_one_by_one_and_say_so(command, widths):
    averaging = {"layers": MLP, "norm": {"type": "batch_norm", "momentum": None}}
    patches = [variant(averaging, seed) for seed in range(2)]
    runs = run_stacked([command(patch) for patch in patches])
    assert widths == []
    assert all("one by one" in run.log for run in runs)
    assert_as_alone(command, patches, runs)
