import copy
import io
from collections import OrderedDict

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from normlab.datasets.format import open_dataset, read_manifest
from normlab.spec import Network, plan_network
from normlab.spec.layers import LAYERS
from normlab.spec.norms import NORMS
from normlab_workers.models.export import Exporter
from normlab_workers.models.network import build_layers, build_network

REQUIRED = {
    "conv": {"channels": 3, "stride": 2},
    "residual": {"layers": [{"type": "conv", "channels": 5}, "norm"]},
}
STEM = {"type": "conv", "channels": 8}


def build(dataset, **network):
    manifest = read_manifest(dataset)
    plan = plan_network(Network.model_validate(network), manifest.facts())
    torch.manual_seed(0)
    return plan, build_network(plan, manifest)


def images(count):
    return torch.rand(count, 1, 8, 8, generator=torch.Generator().manual_seed(count)) * 16


def around(tag):
    """A network with this layer on an image and, where it takes one, on a vector."""
    layer = {"type": tag, **REQUIRED.get(tag, {})}
    on_image = [] if tag == "linear" else [layer]
    on_vector = [] if tag in {"conv", "residual", "max_pool", "avg_pool", "global_avg_pool"} else [layer]
    return [STEM, *on_image, "flatten", {"type": "linear", "features": 12}, *on_vector, "linear"]


@pytest.mark.parametrize("tag", [*NORMS, *LAYERS])
def test_every_layer_has_its_planned_shape_and_parameters_and_exports(digits, tag):
    plan, network = build(digits, layers=around(tag))
    shapes = {}
    probe = copy.deepcopy(network)
    for planned in plan.walk():
        module = probe.get_submodule(planned.name)
        module.register_forward_hook(lambda _, __, y, name=planned.name: shapes.update({name: y.shape[1:]}))
        assert sum(parameter.numel() for parameter in module.parameters()) == planned.parameter_count
    probe(images(6)).square().sum().backward()
    assert shapes == {planned.name: planned.output_shape for planned in plan.walk()}
    assert sum(parameter.numel() for parameter in network.parameters()) == plan.parameter_count
    assert all(parameter.grad.isfinite().all() for parameter in probe.parameters())
    # A rank may be left with no sample of a short last batch.
    probe(images(0)).sum().backward()

    network(images(6))  # moves the running statistics
    program = torch.export.load(io.BytesIO(Exporter(copy.deepcopy(network), (1, 8, 8)).archive()))
    operators = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(target, "namespace", "aten") for target in operators} == {"aten"}
    for batch in map(images, (1, 5)):
        torch.testing.assert_close(program.module()(batch), network.eval()(batch), rtol=1e-4, atol=1e-5)


def test_every_norm_runs_in_onnx_runtime(digits):
    on_vector = [layer for norm in NORMS for layer in ({"type": "linear", "features": 12}, norm)]
    on_image = [layer for norm in NORMS for layer in (STEM, norm)]
    _, network = build(digits, layers=[*on_image, "global_avg_pool", *on_vector, "linear"])
    session = onnxruntime.InferenceSession(Exporter(copy.deepcopy(network), (1, 8, 8)).onnx("logits"))
    for batch in map(images, (1, 5)):
        (logits,) = session.run(["logits"], {"input": batch.numpy()})
        np.testing.assert_allclose(logits, network.eval()(batch).detach(), rtol=1e-3, atol=1e-4)


BLOCK = {"type": "residual", "layers": [STEM, "norm", "relu", STEM, "norm"]}
WIDENING = {"type": "residual", "layers": [{"type": "conv", "channels": 12, "stride": 2}, "norm"]}
DENSE_BLOCK = {"type": "residual", "layers": [{"type": "linear", "features": 6}, "norm"]}
OVERLAPPING_POOL = {"type": "max_pool", "kernel": 2, "stride": 1}


@pytest.mark.parametrize("norm", ["batch_norm", "online_batch_norm"])
@pytest.mark.parametrize(
    ("layers", "relus_left", "pools_left"),
    [
        ([STEM, "norm", "relu", "max_pool", "max_pool"], 0, 1),
        ([STEM, "norm", "max_pool", "relu"], None, 0),
        ([STEM, "norm", "relu", OVERLAPPING_POOL], 0, 1),
        ([STEM, "norm", "tanh", "relu"], 1, 0),
        ([STEM, BLOCK, "relu", WIDENING, "relu", "max_pool"], 0, 0),
        ([STEM, {"type": "residual", "layers": [STEM, "norm", "relu"]}, "relu"], 1, 0),
        (
            [STEM, {"type": "residual", "layers": ["norm"]}, {"type": "residual", "layers": [BLOCK]}, "relu"],
            1,
            0,
        ),
        (["flatten", DENSE_BLOCK, "relu"], 0, 0),
    ],
)
def test_fusion_changes_neither_keys_nor_results(digits, norm, layers, relus_left, pools_left):
    plan, fused = build(digits, norm=norm, layers=[*layers, "flatten", "linear"])
    plain = nn.Sequential(OrderedDict({"_input": fused[0], **build_layers(plan.layers)}))
    plain.load_state_dict(fused.state_dict())
    assert list(fused.state_dict()) == list(plain.state_dict())

    def count(kind):
        return sum(isinstance(module, kind) for module in fused.modules())

    assert relus_left in (None, count(nn.ReLU))
    assert norm != "batch_norm" or count(nn.MaxPool2d) == pools_left
    results = []
    for network in (fused, plain):
        logits = network(images(8))
        logits.square().sum().backward()
        results.append([logits, [parameter.grad for parameter in network.parameters()], network.state_dict()])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_weights_load_into_the_same_network_in_torch_nn(digits):
    named = {"type": "linear", "name": "classifier"}
    _, network = build(digits, layers=[STEM, "norm", "relu", "max_pool", "flatten", named])
    network(images(8))
    stock = nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    )
    stock.add_module("classifier", nn.Linear(128, 10))
    weights = network.state_dict()
    mean, std = weights.pop("_input.mean"), weights.pop("_input.std")
    stock.load_state_dict(weights)
    torch.testing.assert_close(stock.eval()((images(4) - mean) / std), network.eval()(images(4)))


def test_layers_after_a_convolution_see_channels_last(digits):
    _, network = build(digits, preset={"type": "resnet", "depth": 8})
    assert network[:-2](images(4)).is_contiguous(memory_format=torch.channels_last)


def test_a_narrow_projected_shortcut_trains_in_the_layout_that_pytorch_survives(digits):
    _, network = build(digits, preset={"type": "resnet", "depth": 8, "width": 4})
    assert network[:-2](images(64)).is_contiguous()
    for _ in range(10):
        network(images(64)).sum().backward()


def test_a_table_is_imputed_encoded_and_scaled_inside_the_model(table):
    manifest = open_dataset(table).manifest
    _, network = build(table, preset="mlp")
    (size, _, mass), (size_std, _, mass_std) = manifest.scaling.mean, manifest.scaling.std
    rows = torch.tensor([[size + size_std, 2, mass - 2 * mass_std], [torch.nan] * 3, [size, 7, mass]])
    # Each number has a flag for a missing value beside it.
    expected = torch.tensor([[1.0, 0, 0, 0, 1, -2, 0], [0, 1, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 0, 0]])
    torch.testing.assert_close(network[0](rows), expected)
