"""The layers under autograd, autocast and a choice of back end."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

from normlab_kernels import (
    BatchNorm2d,
    L2Norm,
    NormalizeScale,
    OnlineBatchNorm,
    backend_name,
    reference,
    use_backend,
)
from tests.kernels.contract.harness import assert_identical, randomized
from tests.kernels.contract.inputs import channels_last

each_layer = pytest.mark.parametrize(
    "make",
    [
        lambda: BatchNorm2d(3, activation="relu"),
        lambda: BatchNorm2d(3, activation="relu", max_pool=True),
        lambda: OnlineBatchNorm(3),
        L2Norm,
        lambda: NormalizeScale(3, scale=2, across_spatial=True),
    ],
    ids=["batch", "pooled", "online", "l2", "scale"],
)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("layer", "input_count"),
    [
        (BatchNorm2d(3), 1),
        (BatchNorm2d(3, bessel="both", ghost_batch_size=2), 2),
        (BatchNorm2d(3, activation="relu", bessel="none"), 1),
        (BatchNorm2d(3, activation="relu", affine=False), 2),
        (BatchNorm2d(3, activation="relu", max_pool=True), 1),
        (BatchNorm2d(3, frozen=True), 1),
        (OnlineBatchNorm(3, activation="relu").eval(), 2),
        (L2Norm(), 1),
        *((NormalizeScale(3, p, eps=0.1), 1) for p in (0.7, 1, 2, 3.5, math.inf)),
        (NormalizeScale(3, scale=2, across_spatial=True), 1),
        (NormalizeScale(3, size=(1, 1, 2, 1)), 1),
    ],
    ids=str,
)
def test_gradcheck_of_the_reference(layer, input_count):
    parameters = dict(randomized(layer.double()).named_parameters())
    inputs = [channels_last(torch.randn(4, 3, 2, 2).double()).requires_grad_() for _ in range(input_count)]

    def function(*tensors):
        values = dict(zip(parameters, tensors[input_count:], strict=True))
        return torch.func.functional_call(layer, values, tensors[:input_count])

    assert torch.autograd.gradcheck(function, (*inputs, *parameters.values()), fast_mode=True)


@each_layer
def test_autocast_gives_half_precision_and_float32_gradients(make):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), make())
    x = torch.randn(4, 3, 2, 2)
    expected = copy.deepcopy(model)(x)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    y.backward(torch.randn_like(y))
    assert y.dtype == torch.bfloat16
    assert_close(y.float(), expected, atol=0.05, rtol=0.02)
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}


def test_a_residual_of_another_dtype_promotes_as_a_sum_does():
    x, residual = torch.randn(4, 3, 2, 2).bfloat16(), torch.randn(4, 3, 2, 2)
    assert_close(BatchNorm2d(3)(x, residual), nn.BatchNorm2d(3)(x.float()) + residual)


@each_layer
def test_saved_tensors_may_come_back_in_another_layout(make):
    layer, x = randomized(make()), channels_last(torch.randn(4, 3, 4, 4)).requires_grad_()
    plain = copy.deepcopy(layer)(x)
    with saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        offloaded = layer(x)
    grad = torch.randn_like(plain)
    assert_identical(torch.autograd.grad(offloaded, x, grad), torch.autograd.grad(plain, x, grad))


@each_layer
def test_gradients_without_memory_of_their_own(make):
    x = channels_last(torch.randn(4, 3, 2, 2)).requires_grad_()
    y = make()(x)
    expanded, ones = torch.autograd.grad(make()(x).sum(), x), torch.autograd.grad(y, x, torch.ones_like(y))
    assert_identical(expanded, ones)
    assert not torch.autograd.grad(make()(x.contiguous()).sgn().sum(), x)[0].any()


def test_norm_and_relu_keep_one_activation_where_pytorch_keeps_two():
    def activations_kept(model):
        kept = {}
        with saved_tensors_hooks(
            lambda tensor: kept.setdefault(tensor.data_ptr(), tensor), lambda tensor: tensor
        ):
            model(x)
        return sum(tensor.nbytes for tensor in kept.values()) / x.nbytes

    x = channels_last(torch.randn(8, 16, 8, 8)).requires_grad_()
    assert activations_kept(nn.Sequential(nn.BatchNorm2d(16), nn.ReLU())) == pytest.approx(2, abs=0.02)
    assert activations_kept(BatchNorm2d(16, activation="relu")) == pytest.approx(1, abs=0.02)
    assert activations_kept(BatchNorm2d(16, activation="relu", max_pool=True)) == pytest.approx(1, abs=0.02)


def test_backend_name_tells_what_runs():
    assert [backend_name("cpu", dtype) for dtype in (torch.float32, torch.bfloat16)] == ["cpu", "cpu"]
    assert backend_name("cpu", torch.float64) == backend_name("meta") == "reference"
    with use_backend("reference"):
        assert backend_name() == "reference"
        with use_backend("auto"):
            assert backend_name() == "cpu"
    assert backend_name() == "cpu"


def test_the_backward_pass_runs_where_the_forward_pass_did():
    calls = []

    class Recording:
        def __getattr__(self, name):
            calls.append(name)
            return getattr(reference, name)

    with use_backend(Recording()):
        y = L2Norm()(torch.randn(2, 3, requires_grad=True))
    y.sum().backward()
    assert calls == ["vector_norm_forward", "vector_norm_backward"]
