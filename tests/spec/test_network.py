import pytest
import torch

from normlab.spec.layers import _TAKEN_BY_TORCH
from tests.spec.planning import layers, plan

CONV = {"type": "conv", "channels": 8}


def network(**fields):
    return plan(**fields).runs[0].network


def rows(planned):
    return [(row.layer, row.type, tuple(row.output_shape), row.parameter_count) for row in planned.describe()]


def test_shapes_names_and_costs_follow_the_layers():
    planned = network(network=layers(CONV, {"type": "norm", "name": "bn"}, "relu", "max_pool"))

    assert rows(planned) == [
        ("0", "conv", (8, 8, 8), 80),
        ("bn", "batch_norm", (8, 8, 8), 16),
        ("2", "relu", (8, 8, 8), 0),
        ("3", "max_pool", (8, 4, 4), 0),
        ("4", "flatten", (128,), 0),
        ("5", "linear", (10,), 1290),
    ]
    assert planned.parameter_count == 1386
    assert planned.multiply_adds == 9 * 8 * 64 + 1280


@pytest.mark.parametrize("kernel", [1, 2, 3, 8])
@pytest.mark.parametrize("stride", [1, 2, 5])
def test_windows_move_as_in_pytorch(kernel, stride):
    x = torch.zeros(1, 1, 8, 8)
    window = {"kernel": kernel, "stride": stride}

    conv = network(network=layers(CONV | window)).layers[0]
    pool = network(network=layers({"type": "avg_pool"} | window)).layers[0]

    assert conv.output_shape == torch.nn.Conv2d(1, 8, kernel, stride, kernel // 2)(x).shape[1:]
    assert pool.output_shape == torch.nn.AvgPool2d(kernel, stride)(x).shape[1:]


@pytest.mark.parametrize(
    ("norm", "parameters"),
    [
        ({"type": "batch_norm"}, 16),
        ({"type": "batch_norm", "bias": False}, 8),
        ({"type": "batch_norm", "affine": False}, 0),
        ({"type": "online_batch_norm"}, 16),
        ({"type": "l2_norm"}, 0),
        ({"type": "normalize_scale"}, 8),
        ({"type": "normalize_scale", "size": [1]}, 1),
        ({"type": "group_norm", "groups": 2}, 16),
        ({"type": "layer_norm"}, 16),
        ({"type": "rms_norm"}, 8),
        ({"type": "instance_norm"}, 16),
        ({"type": "dynamic_tanh"}, 17),
        ({"type": "batch_norm", "renorm": True}, 16),
        ({"type": "none"}, 0),
    ],
)
@pytest.mark.parametrize(
    ("dataset", "first"), [("digits", CONV), ("table", {"type": "linear", "features": 8})]
)
def test_every_norm_fills_a_slot_on_images_and_on_vectors(dataset, first, norm, parameters):
    planned = network(dataset=dataset, network=layers(first, "norm") | {"norm": norm})

    slot = planned.layers[1]
    assert (slot.layer.type, slot.parameter_count) == (norm["type"], parameters)
    assert (slot.place, slot.options_place) == ("network.layers.1", "network.norm")
    assert planned.layers[-1].name == "3"


def test_a_residual_block_projects_only_where_shapes_differ():
    same = {"type": "residual", "layers": [CONV, "norm"]}
    smaller = {"type": "residual", "name": "down", "layers": [CONV | {"stride": 2}, "layer_norm"]}

    planned = network(network=layers(CONV, same, smaller))

    assert planned.layers[1].parts["shortcut"] == []
    assert rows(planned)[4:9] == [
        ("down", "residual", (8, 4, 4), 0),
        ("down.body.0", "conv", (8, 4, 4), 584),
        ("down.body.1", "layer_norm", (8, 4, 4), 16),
        ("down.shortcut.0", "conv", (8, 4, 4), 64),
        ("down.shortcut.1", "layer_norm", (8, 4, 4), 16),
    ]
    assert planned.parameter_count == sum(row.parameter_count for row in planned.describe())


def test_a_residual_block_of_vectors_projects_with_a_linear_layer():
    block = {"type": "residual", "layers": [{"type": "linear", "features": 5}]}

    (projection,) = network(dataset="table", network=layers(block)).layers[0].parts["shortcut"]

    assert (projection.layer.type, projection.parameter_count) == ("linear", 6 * 5 + 5)


def test_the_resnet_preset_is_resnet_20():
    planned = network(dataset="cifar", network={"preset": "resnet"})

    weighted = [each for each in planned.walk() if each.layer.type in ("conv", "linear")]
    assert len([each for each in weighted if "shortcut" not in each.name]) == 20
    assert planned.parameter_count == 272_474
    assert planned.layers[-2].input_shape == (64, 8, 8)


def test_presets_keep_their_biases_where_the_norm_has_none():
    def first_bias(norm):
        return network(network={"preset": "convnet", "norm": norm}).layers[0].layer.bias

    assert [first_bias(norm) for norm in ("batch_norm", "rms_norm", "none")] == [False, True, True]


def test_a_deep_convnet_stops_pooling_at_one_pixel():
    planned = network(network={"preset": {"type": "convnet", "channels": [4] * 6}})

    assert [each.layer.type for each in planned.layers].count("max_pool") == 3


def test_every_name_that_pytorch_would_refuse_is_known():
    attributes = {name for name in dir(torch.nn.Sequential()) if not name.startswith(("_", "register_"))}

    assert attributes - {"smart_apply"} <= _TAKEN_BY_TORCH  # transformers adds that one to every module.
