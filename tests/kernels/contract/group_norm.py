"""Group norm, instance norm, and masks, which batch norm has too."""

import copy
import math

import pytest
import torch
from hypothesis import strategies as st

from normlab_kernels import BatchNorm1d, BatchNorm2d, GroupNorm, InstanceNorm1d, InstanceNorm2d
from tests.kernels.contract import inputs
from tests.kernels.contract.batch_norm import batch_norm_for, in_both_layouts
from tests.kernels.contract.formulas import except_channels, per_channel
from tests.kernels.contract.harness import assert_identical, assert_near, away_from_relu, randomized
from tests.kernels.cuda import operations


class Masked(torch.nn.Module):
    def __init__(self, norm, mask):
        super().__init__()
        self.norm = norm
        self.register_buffer("mask", mask)

    def forward(self, *tensors):
        return self.norm(*tensors, mask=self.mask)


def check_step(target, layer, x, mask=None, layout=torch.Tensor.contiguous):
    """With a mask, NaN stands at the padding of the input and of the gradient."""
    real = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.unsqueeze(1).expand(x.shape)
    groups = getattr(layer, "num_groups", x.shape[1])

    def mean(values):
        total, count = (each.reshape(len(x), groups, -1).sum(2) for each in (values * real, real))
        means = (total / count.clamp(min=1)).repeat_interleave(x.shape[1] // groups, 1)
        return means.view(*x.shape[:2], *[1] * (x.dim() - 2))

    exact = x.double().requires_grad_()
    r = (mean((exact - mean(exact)).square()) + layer.eps).rsqrt()
    h = (exact - mean(exact)) * r * real
    weight = per_channel(torch.ones(x.shape[1]) if layer.weight is None else layer.weight.detach(), x)
    bias = per_channel(torch.zeros(x.shape[1]) if layer.bias is None else layer.bias.detach(), x)
    z, z_size = weight * h + bias, weight.abs() * (h.abs() + 1) + bias.abs()
    expected = getattr(torch.nn.functional, layer.activation)(z) if layer.activation else z
    grad = torch.randn(x.shape).to(x.dtype)
    if layer.activation == "relu":
        grad = away_from_relu(grad, z, z_size)
    g, expected_dx = torch.autograd.grad(expected * real, [z, exact], grad.double())
    g_size = grad.double().abs() * (1 + z_size * (layer.activation == "silu"))

    x, grad = (layout(each.masked_fill(~real, math.nan)) for each in (x, grad))
    y, dx = target.run(Masked(layer, mask), x, grad=grad)

    assert y.dtype == dx.dtype == x.dtype
    assert_near(y, expected * real, z_size * real)
    q_size = g_size * weight.abs()
    assert_near(dx, expected_dx, real * r * (q_size + (1 + h.abs()) * mean(q_size * (1 + h.abs()))))
    dims = except_channels(x)
    if layer.weight is not None:
        assert_near(layer.weight.grad, (g * h).sum(dims), (g_size * (1 + h.abs())).sum(dims))
    if layer.bias is not None:
        assert_near(layer.bias.grad, g.sum(dims), g_size.sum(dims))


def some_mask(draw, shape):
    return torch.rand(shape[0], *shape[2:]) < draw(st.sampled_from((0.7, 0.1, 1, 0)))


class GroupNormContract:
    def test_matches_the_formulas(self, target):
        def prop(draw):
            groups, size = draw(st.sampled_from((2, 1, 3, 17))), draw(st.sampled_from((4, 1, 2, 5, 16)))
            shape = (draw(st.sampled_from((3, 1, 10))), groups * size, *draw(inputs.spatial_sizes))
            options = {
                "eps": draw(st.sampled_from((1e-5, 1e-3))),
                "affine": draw(st.sampled_from((True, True, False))),
                "bias": draw(st.sampled_from((True, True, False))),
                "activation": draw(st.sampled_from(("silu", "relu", None))),
            }
            if size == 1 and len(shape) > 2:
                layer = (InstanceNorm1d, InstanceNorm2d)[len(shape) - 3](shape[1], **options)
            else:
                layer = GroupNorm(groups, shape[1], **options)
            x = inputs.hard_values(draw, shape, draw(inputs.dtypes))
            mask = some_mask(draw, shape) if draw(st.booleans()) else None
            check_step(target, randomized(layer), x, mask, draw(inputs.layouts))

        target.check(prop)

    @in_both_layouts
    @pytest.mark.parametrize(
        ("shape", "groups", "masked"), [((1, 6, 90, 91), 2, False), ((2, 20, 47, 47), 5, True)]
    )
    def test_large_samples_at_a_large_mean(self, target, layout, shape, groups, masked):
        torch.manual_seed(0)
        layer, mask = GroupNorm(groups, shape[1], activation="silu"), torch.rand(shape[0], *shape[2:]) < 0.5
        mask[0, :30] = False
        check_step(target, randomized(layer), 1e4 + torch.randn(shape), mask if masked else None, layout)

    def test_a_masked_batch_norm_is_a_batch_norm_of_the_real_positions(self, target):
        def prop(draw):
            shape = (
                draw(st.sampled_from((4, 1, 19))),
                draw(inputs.channel_counts),
                *draw(inputs.spatial_sizes),
            )
            options = {"activation": draw(st.sampled_from((None, "relu"))), "momentum": None}
            training, mask, layout = draw(st.integers(0, 3)) > 0, some_mask(draw, shape), draw(inputs.layouts)
            layer = randomized(batch_norm_for(shape, **options)).train(training)
            packed = BatchNorm1d(shape[1], **options).double().train(training)
            packed.load_state_dict(layer.state_dict())
            grad, *tensors = (
                (2 + torch.randn(shape)).masked_fill(~mask.unsqueeze(1), math.nan)
                for _ in range(draw(st.sampled_from((2, 3))))
            )

            actual = target.run(Masked(layer, mask), *map(layout, tensors), grad=grad)
            grad, *tensors = (each.movedim(1, -1)[mask].double() for each in (grad, *tensors))
            expected = target.run(packed, *tensors, grad=grad)

            size = 10 if mask.sum() > 5 else 1000  # a few values may lie close together
            for ours, theirs in zip(actual, expected, strict=True):
                assert_near(ours.movedim(1, -1)[mask], theirs, size)
                assert not ours.movedim(1, -1)[~mask].any()
            for name in ("weight", "bias"):
                assert_near(getattr(layer, name).grad, getattr(packed, name).grad, size * mask.sum())
            torch.testing.assert_close(
                layer.state_dict(), packed.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-5
            )

        target.check(prop)

    @in_both_layouts
    def test_running_values_leave_out_a_sample_that_is_all_padding(self, target, layout):
        layer = InstanceNorm1d(2, momentum=1.0, track_running_stats=True)
        x = torch.tensor([[1.0, 3, 99], [99, 99, 99], [2, 4, 6]])[:, None].expand(3, 2, 3)
        target.run(Masked(layer, x[:, 0] < 99), layout(x))
        assert_near(layer.running_mean, [3, 3])
        assert_near(layer.running_var, [3, 3])

    def test_renorm_matches_the_formula_as_its_limits_open(self, target):
        torch.manual_seed(0)
        layer = randomized(BatchNorm2d(4, renorm=True, renorm_warmup=2))
        for limit, shift_limit in ((1, 0), (2, 2.5), (3, 5), (3, 5)):
            before = copy.deepcopy(layer).double()
            x = torch.randn(3, 4, 2, 3) * torch.tensor([1, 0.1, 30, 1]).view(4, 1, 1)
            x[:, 3] += 50
            exact, grad = x.double().requires_grad_(), torch.randn(x.shape)
            variance, mean = torch.var_mean(exact, (0, 2, 3), correction=0, keepdim=True)
            sigma, running_sigma = (
                (variance + 1e-5).sqrt(),
                (per_channel(before.running_var, x) + 1e-5).sqrt(),
            )
            r = (sigma / running_sigma).clamp(1 / limit, limit).detach()
            d = ((mean - per_channel(before.running_mean, x)) / running_sigma).clamp(
                -shift_limit, shift_limit
            )
            expected = ((exact - mean) / sigma * r + d.detach()) * per_channel(before.weight, x)
            expected = expected + per_channel(before.bias, x)
            expected.backward(grad.double())

            y, dx = target.run(layer, x, grad=grad)

            assert_near(y, expected, 10)
            assert_near(dx, exact.grad, 10)
            assert_near(layer.weight.grad, before.weight.grad, 100)
            assert_near(layer.running_mean, before.running_mean.lerp(mean.flatten(), 0.1), 10)
            layer.zero_grad()

    @pytest.mark.parametrize("channels_last", [False, True])
    def test_a_mask_with_statistics_across_ranks(self, target, channels_last):
        def masked_across_ranks(backend, inputs):
            return operations.across_ranks(backend, inputs, masked=True)

        given = operations.Inputs.random((3, 5, 4, 7), channels_last=channels_last)
        operations.assert_matches_reference(masked_across_ranks, target.backend, given, target.device)

    def test_no_samples(self, target):
        y, dx = target.run(GroupNorm(2, 4), torch.empty(0, 4, 3), grad=torch.empty(0, 4, 3))
        assert_identical((y, dx), (torch.empty(0, 4, 3),) * 2)
