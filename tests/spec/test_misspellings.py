"""A suggestion is a likely one, and a misspelling neither hides nor moves another fault."""

import pytest

from normlab.errors import Invalid
from normlab.spec.base import nearest
from normlab.web.pages.preview import _located
from tests.spec.planning import faults, layers, plan_text

KNOWN = ["trials", "training", "seeds", "flatten", "relu", "gelu", "conv", "batch_norm", "max_pool", "name"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *[("trails", "trials"), ("train", "training"), ("rleu", "relu"), ("flaten", "flatten")],
        *[("BatchNorm2d", "batch_norm"), ("maxpool", "max_pool"), ("convolution", "conv")],
        *[(word, None) for word in ("tags", "attention", "silu", "notes", "lstm", "weight_norm", "avg_pool")],
    ],
)
def test_only_a_likely_word_is_suggested(typed, meant):
    assert nearest(typed, KNOWN) == meant


@pytest.mark.parametrize("fields", [{"gpus": ["a", "b"]}, {"network": layers("attention")}])
def test_a_word_like_no_other_gets_one_fault_that_lists_the_choices(fields):
    (fault,) = faults(**fields)

    assert "use one of" in fault.message


START = "dataset: table\nnetwork: {preset: mlp}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpus: [a]\nnetwork: {preset: mlp}", {"gpus": 1, "dataset": None}),
        ("datset: nowhere\nnetwork: {preset: mlp}", {"datset": 1, "dataset": 1}),
        (START + "trainig:\n  steps: 9\n  batch_size: 500", {"trainig": 3, "training.batch_size": 5}),
        (
            START + "trainig:\n  epoch: 9\n  batch_size: 500",
            {"trainig": 3, "training.epoch": 4, "training.batch_size": 5},
        ),
        (
            START + "training:\n  colour: 9\n  batch_size: 500",
            {"training.colour": 4, "training.batch_size": 5},
        ),
        (
            START + "training:\n  schedule: cosin\n  metric: r2",
            {"training.schedule": 4, "training.metric": 5},
        ),
        (START + "training: {batch_size: 500}\ntrainig: {}", {"trainig": 4, "training.batch_size": 3}),
        (START + "training.steps: 9\ntraining: {metric: r2}", {"training.steps": 3, "training.metric": 4}),
        (START + "seeds: [1]\nbatch_size: 500", {"batch_size": 4, "training.batch_size": 4}),
        (START + "swep:\n  training.batch_size:\n  - 8\n  - 500", {"swep": 3, "training.batch_size": 6}),
        (
            START + "training: {metric: r2}\nsweep:\n  training.batchsize: [8]",
            {"training.batchsize": 5, "training.metric": 3},
        ),
        (START + "training:\n  steps: many\n  warmup_steps: 900", {"training.steps": 4}),
        (
            "dataset: table\nnetwork:\n  layer:\n  - linear\n  - max_pool",
            {"network.layer": 3, "network.layers.1": 5},
        ),
    ],
)
def test_every_true_fault_is_found_at_its_own_line(text, expected):
    with pytest.raises(Invalid) as refusal:
        plan_text(text)

    remarks = _located(refusal.value.faults, text.encode())
    assert {remark.fault.place: remark.line for remark in remarks} == expected
