import copy
import math

import pytest
import torch
from hypothesis import strategies as st

from normlab_kernels import BatchNorm1d, BatchNorm2d
from tests.kernels.contract import formulas, inputs
from tests.kernels.contract.formulas import except_channels, per_channel
from tests.kernels.contract.harness import assert_identical, assert_near, away_from_relu, randomized

in_both_layouts = pytest.mark.parametrize("layout", inputs.DENSE_LAYOUTS)


def batch_norm_for(shape, **options):
    return (BatchNorm2d if len(shape) == 4 else BatchNorm1d)(shape[1], **options)


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def check_step(target, layer, x, residual=None, grad_layout=torch.Tensor.contiguous):
    """One forward and backward pass against the formulas: output, gradients and running values."""
    before, dims = copy.deepcopy(layer), except_channels(x)
    learning = layer.training and not layer.frozen
    exact = x.double().requires_grad_()
    weight = per_channel(torch.ones(x.shape[1]) if layer.weight is None else layer.weight.detach(), x)
    bias = per_channel(torch.zeros(x.shape[1]) if layer.bias is None else layer.bias.detach(), x)
    if learning or not layer.track_running_stats:
        ghost = layer.ghost_batch_size if learning else None
        h, r = formulas.batch_normalized(exact, layer.eps, layer.bessel, ghost)
    else:
        r = (per_channel(layer.running_var, x) + layer.eps).rsqrt()
        h = (exact - per_channel(layer.running_mean, x)) * r
    added = 0 if residual is None else residual.double()
    z, z_size = weight * h + bias + added, weight.abs() * (h.abs() + 1) + bias.abs() + abs(added)
    grad = torch.randn(x.shape).to(x.dtype)
    if layer.activation:
        grad = away_from_relu(grad, z, z_size)
    g = grad.double() * (z > 0) if layer.activation else grad.double()

    y, dx, *residual_grad = target.run(layer, x, *[residual][: residual is not None], grad=grad_layout(grad))

    assert y.dtype == dx.dtype == x.dtype
    assert_near(y, z.relu() if layer.activation else z, z_size)
    terms = g.abs() + (1 + h.abs()) * (g.abs() * (1 + h.abs())).mean(dims, keepdim=True)
    assert_near(dx, torch.autograd.grad(z, exact, g)[0], weight.abs() * r * terms)
    if residual is not None:
        assert_near(residual_grad[0], g, 0)
    if layer.weight is not None:
        assert_near(layer.weight.grad, (g * h).sum(dims), (g.abs() * (1 + h.abs())).sum(dims))
    if layer.bias is not None:
        assert_near(layer.bias.grad, g.sum(dims), g.abs().sum(dims))
    check_running_values(before, layer, x.double())


def check_running_values(before, after, x):
    _, counts, means, m2s = zip(*formulas.batch_moments(x, before.ghost_batch_size), strict=True)
    if not (before.training and before.track_running_stats) or before.frozen or counts[0] == 1:
        assert_identical(dict(after.named_buffers()), dict(before.named_buffers()))
        return
    assert after.num_batches_tracked == before.num_batches_tracked + 1
    momentum = 1 / after.num_batches_tracked.item() if before.momentum is None else before.momentum
    mean = torch.stack(means).mean(0).flatten()
    var = torch.stack(m2s).mean(0).flatten() / (counts[0] - (before.bessel != "none"))
    mean_size = before.running_mean.abs() + torch.stack(means).abs().mean(0).flatten() + var.sqrt()
    assert_near(after.running_mean, before.running_mean.double().lerp(mean, momentum), mean_size)
    assert_near(after.running_var, before.running_var.double().lerp(var, momentum))


class BatchNormContract:
    def test_matches_the_formulas(self, target):
        def prop(draw):
            groups, size = draw(st.sampled_from((1, 1, 2, 3))), draw(st.sampled_from((4, 1, 2, 5, 19)))
            shape = (groups * size, draw(inputs.channel_counts), *draw(inputs.spatial_sizes))
            mode = draw(st.sampled_from(("train", "train", "train", "eval", "frozen", "untracked")))
            layer = batch_norm_for(
                shape,
                eps=draw(st.sampled_from((1e-5, 1e-3))),
                momentum=draw(st.sampled_from((0.1, None, 1.0))),
                affine=draw(st.sampled_from((True, True, False))),
                bias=draw(st.sampled_from((True, True, False))),
                track_running_stats=mode != "untracked",
                activation=draw(st.sampled_from(("relu", None))),
                bessel=draw(st.sampled_from(("running", "both", "none"))),
                ghost_batch_size=size if groups > 1 else None,
                frozen=mode == "frozen",
            )
            randomized(layer).train(mode != "eval")
            if layer.track_running_stats:
                layer.num_batches_tracked.fill_(draw(st.integers(0, 3)))
            dtype = draw(inputs.dtypes)
            x = draw(inputs.layouts)(inputs.hard_values(draw, shape, dtype))
            residual = draw(inputs.layouts)(torch.randn(shape).to(dtype)) if draw(st.booleans()) else None
            check_step(target, layer, x, residual, draw(inputs.layouts))

        target.check(prop)

    @in_both_layouts
    @pytest.mark.parametrize(
        ("shape", "ghost_batch_size"),
        [
            ((3, 2, 101, 103), None),
            ((6, 37, 20, 23), None),
            ((6, 9, 47, 47), 3),
            ((4099, 19), None),
            ((48, 1100), 24),
            ((300, 9, 5, 5), None),
        ],
    )
    def test_long_channels_and_wide_rows(self, target, layout, shape, ghost_batch_size):
        torch.manual_seed(0)
        layer = randomized(batch_norm_for(shape, activation="relu", ghost_batch_size=ghost_batch_size))
        x = 1e4 + torch.randn(shape)
        check_step(target, layer, layout(x))
        x.view(-1)[0] = 1e7
        check_step(target, layer, layout(x), layout(torch.randn(shape)))

    @in_both_layouts
    def test_a_huge_constant_gives_zero(self, target, layout):
        x = layout(torch.full((1, 2, 3, 3), 1e7))
        assert_identical(target.run(BatchNorm2d(2), x), torch.zeros_like(x))

    def test_a_large_mean_costs_no_digits(self, target):
        y = target.run(BatchNorm1d(1), column(40000, 40001, 40002, 40003))
        assert_near(y, column(-1.5, -0.5, 0.5, 1.5).double() / math.sqrt(1.25 + 1e-5))

    @pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
    @pytest.mark.parametrize("activation", [None, "relu"])
    def test_a_non_finite_channel_shows_nan_and_keeps_its_running_values(self, target, poison, activation):
        layer = BatchNorm1d(2, momentum=1.0, activation=activation)
        y = target.run(layer, torch.tensor([[1.0, 0.0], [poison, 4.0]]))
        assert y[:, 0].isnan().all()
        assert y[:, 1].isfinite().all()
        assert layer.running_mean.tolist() == [0, 2]
        assert layer.running_var.tolist() == [1, 8]
        target.run(layer, torch.tensor([[1.0, 0.0], [3.0, 4.0]]))
        assert layer.running_mean.tolist() == [2, 2]

    def test_a_variance_beyond_float32_stays_out_of_the_running_values(self, target):
        layer = BatchNorm1d(1)
        target.run(layer, column(1e30, -3e30))
        assert (layer.running_mean.item(), layer.running_var.item()) == (0, 1)

    @pytest.mark.parametrize("shape", [(0, 3), (0, 3, 2, 2), (2, 3, 0, 2)])
    def test_an_empty_batch_changes_nothing(self, target, shape):
        layer = batch_norm_for(shape, momentum=None)
        before = copy.deepcopy(layer.state_dict())
        y, dx = target.run(layer, torch.empty(shape), grad=torch.empty(shape))
        assert y.shape == dx.shape == shape
        assert_identical(layer.state_dict(), before)
        assert layer.weight.grad.tolist() == [0, 0, 0]

    @pytest.mark.parametrize("bessel", ["running", "both", "none"])
    def test_a_single_value_gives_the_bias(self, target, bessel):
        layer = randomized(BatchNorm1d(3, eps=0, bessel=bessel))
        before = copy.deepcopy(layer.state_dict())
        y, dx = target.run(layer, torch.tensor([[5.0, -2.0, 1e7]]), grad=torch.ones(1, 3))
        assert_identical(y[0], layer.bias.detach())
        assert not dx.any()
        assert_identical(layer.state_dict(), before)

    @pytest.mark.parametrize(
        ("bessel", "normalizing", "stored"), [("running", 1, 2), ("both", 2, 2), ("none", 1, 1)]
    )
    def test_bessel_conventions(self, target, bessel, normalizing, stored):
        layer = BatchNorm1d(1, eps=0, momentum=1.0, bessel=bessel)
        assert_near(target.run(layer, column(0, 2)), column(-1, 1).double() / math.sqrt(normalizing))
        assert layer.running_var.item() == stored

    @in_both_layouts
    def test_the_same_input_gives_the_same_bits_in_its_own_layout(self, target, layout):
        torch.manual_seed(0)
        x, grad = layout(torch.randn(4, 20, 9, 9)), torch.randn(4, 20, 9, 9)
        first, second = (target.run(BatchNorm2d(20, activation="relu"), x, grad=grad) for _ in range(2))
        assert_identical(first, second)
        assert first[0].stride() == x.stride()
