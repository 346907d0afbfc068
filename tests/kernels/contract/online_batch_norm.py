import copy
import math

import pytest
import torch
from hypothesis import strategies as st

from normlab_kernels import OnlineBatchNorm
from tests.kernels.contract import formulas, inputs
from tests.kernels.contract.formulas import except_channels, per_channel
from tests.kernels.contract.harness import assert_identical, assert_near, away_from_relu, randomized

STATE = ("running_mean", "running_var", "control_scale", "control_shift")


def state_of(layer):
    return [getattr(layer, name).double() for name in STATE]


def check_step(target, layer, x, residual=None, grad_layout=torch.Tensor.contiguous):
    """One training step against a plain loop."""
    mean, var, scale, shift = state_of(layer)
    dims, weight, bias = (
        except_channels(x),
        per_channel(layer.weight.detach(), x),
        per_channel(layer.bias.detach(), x),
    )
    h, r, means, mean, var = formulas.online_normalized(
        x.double(), mean, var, layer.eps, layer.momentum, layer.track_variance
    )
    # The state is float32, so h is no better than a rounding of the largest mean so far.
    largest_mean = means.abs().amax(dims, keepdim=True) + per_channel(layer.running_mean.abs(), x)
    h_size = h.abs() + 1 + largest_mean * r / 10
    added = 0 if residual is None else residual.double()
    z, z_size = weight * h + bias + added, weight.abs() * h_size + bias.abs() + abs(added)
    grad = torch.randn(x.shape).to(x.dtype)
    if layer.activation:
        grad = away_from_relu(grad, z, z_size)
    g = grad.double() * (z > 0) if layer.activation else grad.double()

    y, dx, *residual_grad = target.run(layer, x, *[residual][: residual is not None], grad=grad_layout(grad))

    assert_near(y, z.relu() if layer.activation else z, z_size)
    assert_near(layer.running_mean, mean, largest_mean.flatten())
    assert_near(layer.running_var, var, var + largest_mean.flatten() * var.sqrt() / 10)
    assert_near(layer.weight.grad, (g * h).sum(dims), (g.abs() * h_size).sum(dims))
    assert_near(layer.bias.grad, g.sum(dims), g.abs().sum(dims))
    if residual is not None:
        assert_near(residual_grad[0], g, 0)
    if not layer.control:
        assert_near(dx, weight * g * r)
        assert_identical(state_of(layer)[2:], [scale, shift])
        return
    expected, new_scale, new_shift = formulas.controlled_gradient(
        weight * g, h, r, scale, shift, layer.momentum
    )
    scale_size = scale.abs() + ((weight * g).abs() * h_size).sum(dims) / x[0, 0].numel()
    dx_size = ((weight * g).abs() + layer.momentum * per_channel(scale_size, x) * h_size) * r
    shift_size = shift.abs() + dx_size.sum(dims) / x[0, 0].numel()
    assert_near(dx, expected, dx_size + layer.momentum * per_channel(shift_size, x))
    assert_near(layer.control_scale, new_scale, scale_size)
    assert_near(layer.control_shift, new_shift, shift_size)


class OnlineContract:
    def test_matches_a_plain_loop(self, target):
        def prop(draw):
            spatial = draw(inputs.spatial_sizes | st.just((2, 3, 2)))
            shape = (draw(st.sampled_from((3, 1, 2, 19))), draw(inputs.channel_counts), *spatial)
            track_variance = draw(st.sampled_from((True, True, False)))
            layer = OnlineBatchNorm(
                shape[1],
                momentum=draw(st.sampled_from((0.01, 0.1))),
                activation=draw(st.sampled_from(("relu", None))),
                track_variance=track_variance,
                # On unnormalized values the control process diverges, and amplifies every rounding.
                control=track_variance and draw(st.sampled_from((True, True, False))),
            )
            dtype = draw(inputs.dtypes)
            x = draw(inputs.layouts)(inputs.hard_values(draw, shape, dtype))
            residual = draw(inputs.layouts)(torch.randn(shape).to(dtype)) if draw(st.booleans()) else None
            check_step(target, randomized(layer), x, residual, draw(inputs.layouts))
            assert layer.num_batches_tracked == 1

        target.check(prop)

    @pytest.mark.parametrize("layout", inputs.DENSE_LAYOUTS)
    @pytest.mark.parametrize("shape", [(3, 9, 47, 47), (150, 20, 5, 5), (70, 900), (1, 40, 40, 40)])
    def test_large_samples_and_long_batches(self, target, layout, shape):
        torch.manual_seed(0)
        layer = randomized(OnlineBatchNorm(shape[1], activation="relu"))
        check_step(target, layer, layout(3 + 2 * torch.randn(shape)), layout(torch.randn(shape)))

    @pytest.mark.parametrize("layout", inputs.DENSE_LAYOUTS)
    @pytest.mark.parametrize("shape", [(7, 5), (7, 5, 3, 3)])
    def test_where_batches_are_cut_changes_nothing(self, target, layout, shape):
        torch.manual_seed(0)
        whole = randomized(OnlineBatchNorm(5, momentum=0.1))
        cut = copy.deepcopy(whole)
        x, grad = layout(torch.randn(shape)), torch.randn(shape)
        expected = target.run(whole, x, grad=grad)
        pieces = [target.run(cut, x[rows], grad=grad[rows]) for rows in (slice(1), slice(1, 5), slice(5, 7))]
        assert_identical([torch.cat(results) for results in zip(*pieces, strict=True)], list(expected))
        assert_identical(state_of(cut), state_of(whole))

    def test_eval_uses_the_stored_values(self, target):
        torch.manual_seed(0)
        layer = randomized(OnlineBatchNorm(5)).eval()
        before = copy.deepcopy(layer.state_dict())
        x, grad = torch.randn(3, 5), torch.randn(3, 5)
        y, dx = target.run(layer, x, grad=grad)
        scale = layer.weight.double() / (layer.running_var.double() + layer.eps).sqrt()
        assert_near(y, (x - layer.running_mean) * scale + layer.bias, 1)
        assert_near(dx, grad * scale)
        assert_identical(layer.state_dict(), before)

    def test_the_original_rule_lets_the_variance_decay_whatever_the_data(self, target):
        layer = OnlineBatchNorm(1, momentum=0.1, track_variance=False, control=False)
        target.run(layer, 100 * torch.randn(20, 1))
        assert_near(layer.running_var, [0.9**20])

    def test_a_feature_is_bounded_however_large_it_is(self, target):
        y = target.run(OnlineBatchNorm(1, momentum=0.1), torch.tensor([[1e9]]))
        assert_near(y, [[math.sqrt(0.9 / 0.1)]])

    @pytest.mark.parametrize("poison", [math.inf, math.nan])
    @pytest.mark.parametrize("shape", [(3, 2), (3, 2, 2, 2)])
    def test_non_finite_values_stay_out_of_the_state(self, target, shape, poison):
        torch.manual_seed(0)
        x, grad, layer, clean = torch.randn(shape), torch.randn(shape), OnlineBatchNorm(2), OnlineBatchNorm(2)
        x[1].view(2, -1)[:, 0] = poison
        y, _ = target.run(layer, x, grad=grad)
        expected, _ = target.run(clean, x[::2], grad=grad[::2])
        assert not y[1].isfinite().all()
        assert_identical(y[::2], expected)
        assert_identical(state_of(layer), state_of(clean))

    def test_an_empty_batch_changes_nothing(self, target):
        layer = OnlineBatchNorm(3)
        before = copy.deepcopy(layer.state_dict())
        y, dx = target.run(layer, torch.empty(0, 3, 2), grad=torch.empty(0, 3, 2))
        assert y.shape == dx.shape == (0, 3, 2)
        assert_identical(layer.state_dict(), before)
