"""What validation knows of a pretrained network or a checkpoint, without torch."""

from dataclasses import replace

import pytest
import timm
import torch

from normlab.errors import Invalid, NotFound
from normlab.limits import Limits
from normlab.pretrained import modules
from normlab.pretrained.description import ModelOptions
from normlab.pretrained.tracing import trace_architecture
from normlab.spec import Network, apply_patch, plan_experiment
from normlab.spec.sources import CheckpointFacts, ModelFacts, Weights
from tests.spec.planning import DATASETS, find_dataset
from tests.support.models import traced

EARLIER = {
    1: ({"preset": "convnet", "norm": "group_norm"}, "digits"),
    2: ({"preset": "mlp"}, "table"),
    3: ({"pretrained": "test_resnet", "image_size": 40, "freeze": "backbone"}, "cifar"),
}
DATA = DATASETS | {
    "table": replace(DATASETS["table"], feature_names=tuple("abcdef")),
    "reordered": replace(DATASETS["table"], feature_names=tuple("abdcef")),
    "rgba": replace(DATASETS["cifar"], shape=(4, 8, 8), features=(4, 8, 8)),
}


def find_model(name):
    if name == "nothing":
        raise NotFound("There is no model named 'nothing'.")
    if name == "other-eps":
        architecture = traced("test_resnet").model_copy(deep=True)
        for layer in architecture.batch_norms:
            layer.eps = 0.5 if layer.name == "bn1" else 1e-3
        return ModelFacts(architecture, True)
    return ModelFacts(traced(name.removeprefix("untrained-")), not name.startswith("untrained-"))


def find_checkpoint(start):
    network, dataset = EARLIER[start.run]
    return CheckpointFacts(Network.model_validate(network), DATA[dataset])


def plan(network, dataset="digits", **fields):
    document = {"dataset": dataset, "network": network, **fields}
    weights = Weights(find_model, find_checkpoint)
    return plan_experiment(document, lambda name: DATA.get(name) or find_dataset(name), Limits(), weights)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *(("test_resnet", size) for size in (None, 9, 64, 65, 97, 250)),
        ("test_efficientnet", 75),
        ("test_convnext", 100),
        ("test_vit", 48),
    ],
)
def test_the_planned_shapes_and_parameters_are_those_of_timms_module(name, size):
    network = plan({"pretrained": name, "image_size": size}).runs[0].network
    model, seen = timm.create_model(name, num_classes=10).eval(), {}
    modules.resize(model, traced(name).image_size, network.image_size)
    for key, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, key=key: seen.update({key: output.shape[1:]}))

    model(torch.zeros(1, 3, network.image_size, network.image_size))

    layers = [planned for planned in network.layers if planned.layer.type != "parameter"]
    assert {planned.name: planned.output_shape for planned in layers}.items() <= seen.items()
    assert network.parameter_count == sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("network", "dataset", "place", "words"),
    [
        ({"pretrained": "nothing"}, "digits", "network.pretrained", "no model named"),
        ({"pretrained": "test_resnet"}, "table", "network.pretrained", "needs images"),
        ({"pretrained": "test_resnet"}, "rgba", "network.pretrained", "4 channels"),
        ({"pretrained": "test_resnet", "preset": "mlp"}, "digits", "network", "give either"),
        ({"pretrained": "test_vit", "image_size": 100}, "digits", "network.image_size", "that fits is 96"),
        ({"preset": "mlp", "image_size": 32}, "table", "network.image_size", "needs images"),
        ({"pretrained": "test_resnet", "freeze": ["layr1"]}, "digits", "network.freeze.0", "mean 'layer1'"),
        (
            {"pretrained": "test_resnet", "freeze": ["backbone", "fc"]},
            "digits",
            "network.freeze",
            "no weights",
        ),
        (
            {"pretrained": "test_resnet", "norm": {"type": "group_norm", "groups": 64}},
            "digits",
            "network.norm",
            "at layer conv1.1, 64 groups do not divide",
        ),
        ({"start_from": {"run": 1}}, "cifar", "network.start_from", "32×3×3×3 here, and weights of 32×1×3×3"),
        (
            {"start_from": {"run": 1}, "preset": "mlp"},
            "digits",
            "network.start_from",
            "keep that run's layers",
        ),
        ({"start_from": {"run": 3}, "preset": "mlp"}, "digits", "network.start_from", "model test_resnet"),
    ],
)
def test_a_refusal_names_its_place_and_cause(network, dataset, place, words):
    with pytest.raises(Invalid) as refusal:
        plan(network, dataset)

    (fault,) = refusal.value.faults
    assert (fault.place, words in fault.message) == (place, True), fault


def test_live_statistics_of_one_value_are_refused_and_frozen_ones_are_not():
    network = {"pretrained": "test_resnet", "image_size": 32}
    with pytest.raises(Invalid, match="one value for each channel"):
        plan(network | {"norm": "batch_norm"}, training={"batch_size": 1})
    assert plan(network, training={"batch_size": 1}).warnings == []


FROZEN = {"type": "batch_norm", "frozen": True}


@pytest.mark.parametrize(
    ("network", "dataset", "words"),
    [
        ({"preset": "mlp", "norm": FROZEN}, "digits", "never trained"),
        ({"pretrained": "untrained-test_resnet", "norm": FROZEN}, "digits", "never trained"),
        ({"start_from": {"run": 1}, "norm": FROZEN}, "digits", "never trained"),
        ({"pretrained": "test_vit", "norm": FROZEN}, "digits", "has no batch norm"),
        ({"preset": "mlp", "norm": "none", "freeze": "backbone"}, "digits", "keeps random weights"),
        ({"start_from": {"run": 2}}, "reordered", "learned for 'c' will be given 'd'"),
        ({"start_from": {"run": 2}, "norm": FROZEN}, "table", None),
        ({"start_from": {"run": 2}}, "prices", None),
        ({"pretrained": "test_resnet", "norm": FROZEN}, "digits", None),
        ({"pretrained": "test_resnet"}, "digits", None),
    ],
)
def test_warnings(network, dataset, words):
    warnings = plan(network, dataset, training={"steps": 3}).warnings

    assert [words in warning.message for warning in warnings] == [True] * bool(words), warnings


@pytest.mark.parametrize(
    ("network", "frozen"),
    [
        ({"pretrained": "test_resnet"}, True),
        ({"pretrained": "test_resnet", "norm": "batch_norm"}, False),
        ({"pretrained": "test_resnet", "norm": {"momentum": 0.2}}, False),
        ({"pretrained": "untrained-test_resnet"}, False),
        ({"start_from": {"run": 3}}, False),
        ({"start_from": {"run": 3}, "pretrained": "test_resnet"}, False),
    ],
)
def test_trained_statistics_are_frozen_unless_a_norm_is_given_and_a_stored_spec_keeps_its_own(
    network, frozen
):
    spec = plan(network).runs[0].spec

    assert spec.network.norm.frozen == frozen
    assert plan(spec.network.model_dump()).runs[0].spec.network == spec.network


def test_a_model_keeps_its_own_eps_unless_the_spec_gives_one():
    norms = ["batch_norm", FROZEN, {"type": "batch_norm", "eps": 1e-5}]

    planned = plan({"pretrained": "other-eps"}, sweep={"network.norm": norms})

    assert [run.spec.network.norm.eps for run in planned.runs] == [1e-3, 1e-3, 1e-5]
    assert planned.spec.network.norm.eps == 1e-3
    odd_one = [each.layer.eps for run in planned.runs for each in run.network.layers if each.name == "bn1"]
    assert odd_one == [0.5, 0.5, 1e-5]


def test_start_from_takes_whatever_the_spec_leaves_out():
    network = plan({"start_from": {"run": 3}, "freeze": []}).runs[0].spec.network

    assert (network.pretrained, network.image_size, network.freeze) == ("test_resnet", 40, [])
    assert plan(network.model_dump()).runs[0].spec.network == network


def test_a_patch_can_swap_a_preset_for_a_model():
    patched = apply_patch({"network": {"preset": "mlp", "layers": None}}, {"network.pretrained": "mine"})

    assert patched == {"network": {"pretrained": "mine"}}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" ResNet18", "resnet18"),
        ("timm/resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("hf-hub:timm/resnet18.a1_in1k", "resnet18.a1_in1k"),
        ("EfficientNet-B0", "efficientnet_b0"),
    ],
)
def test_an_architecture_may_be_typed_as_people_know_it(typed, name):
    assert ModelOptions(architecture=typed).architecture == name


@pytest.mark.parametrize(("name", "words"), [("ResNet-18", "did you mean 'resnet18'"), ("resnet18.x", "tag")])
def test_an_unknown_architecture_is_named(name, words):
    with pytest.raises(Invalid, match=words):
        trace_architecture(ModelOptions(architecture=name))
