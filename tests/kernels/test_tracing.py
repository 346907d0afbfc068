"""The layers under torch.compile, torch.export, ONNX, and on tensors without memory."""

import copy
import math

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from normlab_kernels import BatchNorm1d, BatchNorm2d, L2Norm, NormalizeScale, OnlineBatchNorm
from tests.kernels.contract.harness import randomized
from tests.kernels.contract.inputs import channels_last


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.batch = BatchNorm2d(5, momentum=None, activation="relu", ghost_batch_size=2)
        self.online = OnlineBatchNorm(5, activation="relu")
        self.images = nn.Sequential(
            BatchNorm2d(5, affine=False, max_pool=True),
            NormalizeScale(5, l1=0.1),
            NormalizeScale(5, p=3, scale=2, across_spatial=True),
            NormalizeScale(5, p=math.inf, size=(2, 1)),
        )
        self.features = nn.Sequential(nn.Flatten(), BatchNorm1d(20, frozen=True), L2Norm())

    def forward(self, x):
        return self.features(self.images(self.online(self.batch(2 * x, x), x)))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return randomized(EveryLayer())


def images(count):
    return torch.randn(count, 5, 4, 4)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_to_one_graph_that_trains_alike(model, compiler):
    torch.compiler.reset()
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, backend=compiler)
    for count in (4, 6, 8):
        x, grad = channels_last(images(count)).requires_grad_(), torch.randn(count, 20)
        results = []
        for run, module in ((compiled, twin), (model, model)):
            y = run(x)
            results.append((y, torch.autograd.grad(y, [x, *module.parameters()], grad), module.state_dict()))
        assert_close(*results, atol=1e-4, rtol=1e-4)


def exported(model):
    return torch.export.export(model.eval(), (images(3),), dynamic_shapes=({0: torch.export.Dim("batch")},))


def test_exports_to_stock_operators_for_any_batch_size(model):
    program = exported(model)
    assert {node.target.namespace for node in program.graph.nodes if hasattr(node.target, "namespace")} == {
        "aten"
    }
    for x in (images(1), images(7)):
        assert_close(program.module()(x), model(x))


def test_exports_a_layer_that_always_uses_batch_statistics():
    layer = BatchNorm2d(5, track_running_stats=False)
    x = images(7)
    assert_close(exported(layer).module()(x), layer(x))


def test_an_exported_norm_neither_overflows_nor_divides_by_zero():
    x = images(3) * torch.tensor([1e30, 1e-23, 0]).view(3, 1, 1, 1)
    assert_close(exported(L2Norm()).module()(x), L2Norm()(x))


@pytest.mark.slow
def test_onnx_runtime_agrees(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    graph = torch.onnx.export(exported(model), verbose=False).model_proto
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    for x in (images(1), images(7)):
        assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x))


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_tensors_without_memory_get_shapes(mode):
    with mode():
        x = images(4).requires_grad_()
        y = EveryLayer()(x)
        y.sum().backward()
    assert (y.shape, x.grad.shape) == ((4, 20), x.shape)
