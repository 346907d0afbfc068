"""Runs a layer on a back end, and compares what comes back."""

from dataclasses import dataclass

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from normlab_kernels import use_backend
from normlab_kernels.backend import Backend

# Of the size of the terms that make up a result. About 80 float32 roundings.
ARITHMETIC_ERROR = 5e-6


@dataclass(frozen=True)
class Target:
    backend: Backend
    device: str | torch.device = "cpu"
    examples: int = 100  # for each property

    def run(self, layer, *inputs, grad=None):
        """The output, and with `grad` the gradient of each input. The layer ends up on the CPU again."""
        layer.zero_grad()
        leaves = [self.moved(tensor).requires_grad_() for tensor in inputs]
        with use_backend(self.backend):
            y = layer.to(self.device)(*leaves)
        gradients = []
        if grad is not None:
            grad = self.moved(grad)
            before = grad.clone()
            y.backward(grad)
            assert_identical(grad, before)
            gradients = [leaf.grad.cpu() for leaf in leaves]
        for leaf, tensor in zip(leaves, inputs, strict=True):
            assert_identical(leaf.detach().cpu(), tensor)
        layer.cpu()
        return (y.detach().cpu(), *gradients) if gradients else y.detach().cpu()

    def moved(self, tensor):
        """A copy on the device, with the same strides and offset."""
        memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(self.device, copy=True)
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()

    def check(self, prop):
        """Run `prop(draw)` on seeded examples."""

        @settings(
            max_examples=self.examples,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data(), st.integers(0, 2**31))
        def run(data, seed):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(seed)
                prop(data.draw)

        run()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, scale=None):
    """Within one rounding to `actual`'s dtype, plus float32 arithmetic on terms of size `scale`."""
    expected = torch.as_tensor(expected, dtype=torch.float64).detach()
    assert actual.shape == expected.shape
    limits = torch.finfo(actual.dtype)
    scale = expected.abs() if scale is None else torch.as_tensor(scale).detach()
    allowed = limits.eps * (expected.abs() + limits.tiny) + ARITHMETIC_ERROR * scale
    overflowed = actual.isinf() & (expected.abs() + allowed > limits.max)
    excess = ((actual.detach().double() - expected).abs() / allowed).masked_fill(overflowed, 0)
    assert bool((excess <= 1).all()), f"off by {excess.max():.3g} times what is allowed"


def randomized(layer):
    """Parameters and state that no mistake can hide behind: unequal, and of both signs."""
    with torch.no_grad():
        for name, tensor in layer.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2) if name.endswith("running_var") else tensor.normal_()
    return layer


def away_from_relu(grad, before_relu, scale):
    """A value within rounding of zero may fall on either side, so it is given no gradient."""
    undecided = before_relu.abs() <= 10 * ARITHMETIC_ERROR * scale + torch.finfo(grad.dtype).tiny
    return grad.masked_fill(undecided, 0)
