import math

import pytest
import torch
from hypothesis import strategies as st

from normlab_kernels import LayerNorm, RMSNorm
from tests.kernels.contract import inputs
from tests.kernels.contract.harness import assert_identical, assert_near, randomized


class Adding(torch.nn.Module):
    """Both results of `add_and_norm`, in one tensor."""

    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, residual):
        return torch.stack(self.norm.add_and_norm(x, residual))


def transposed(x):
    """Rows that are whole, but in another order, as attention's heads are."""
    return x.transpose(0, 1).contiguous().transpose(0, 1) if x.dim() > 2 else x


def check_step(target, layer, x, residual=None, grad_layout=torch.Tensor.contiguous):
    stream = x if residual is None else x + residual
    exact, dims = stream.double().requires_grad_(), list(range(-len(layer.normalized_shape), 0))
    centred = exact - exact.mean(dims, keepdim=True) if isinstance(layer, LayerNorm) else exact
    r = (centred.square().mean(dims, keepdim=True) + layer.eps).rsqrt()
    h, bias = centred * r, getattr(layer, "bias", None)
    weight, shift = (
        torch.tensor(absent) if each is None else each.detach().double()
        for each, absent in ((layer.weight, 1.0), (bias, 0.0))
    )
    grad, stream_grad = torch.randn(2, *x.shape).to(x.dtype)
    g, q = grad.double(), grad.double() * weight
    (expected,) = torch.autograd.grad(h, exact, q)
    size = r * (q.abs() + (1 + h.abs()) * (q.abs() * (1 + h.abs())).mean(dims, keepdim=True))

    if residual is None:
        y, dx = target.run(layer, x, grad=grad_layout(grad))
    else:
        (y, total), dx, dresidual = target.run(
            Adding(layer), x, residual, grad=torch.stack([grad, stream_grad])
        )
        assert_identical(total, stream)
        assert_identical(dresidual, dx)
        expected, size = expected + stream_grad, size + stream_grad.abs()

    assert y.dtype == dx.dtype == x.dtype
    assert_near(y, weight * h + shift, weight.abs() * (h.abs() + 1) + shift.abs())
    assert_near(dx, expected, size)
    for parameter, terms, sizes in ((layer.weight, g * h, g.abs() * (1 + h.abs())), (bias, g, g.abs())):
        if parameter is not None:
            assert_near(
                parameter.grad, terms.sum_to_size(parameter.shape), sizes.sum_to_size(parameter.shape)
            )


class RowNormContract:
    def test_matches_the_formulas(self, target):
        def prop(draw):
            row = draw(
                st.sampled_from(((64,), (2,), (3,), (15,), (16,), (17,), (40,), (131,), (768,), (3, 8)))
            )
            shape, dtype = (
                (*draw(st.sampled_from(((5,), (), (1,), (2, 3), (37,)))), *row),
                draw(inputs.dtypes),
            )
            eps, affine = draw(st.sampled_from((1e-5, 1e-3))), draw(st.sampled_from((True, True, False)))
            if draw(st.booleans()):
                layer = LayerNorm(row, eps, affine, bias=draw(st.booleans()))
            else:
                layer = RMSNorm(row, eps, affine)
            layouts = st.sampled_from(
                (torch.Tensor.contiguous, transposed, inputs.misaligned, inputs.every_other)
            )
            x = draw(layouts)(inputs.hard_values(draw, shape, dtype))
            residual = draw(layouts)(torch.randn(shape).to(dtype)) if draw(st.booleans()) else None
            check_step(target, randomized(layer), x, residual, draw(layouts))

        target.check(prop)

    @pytest.mark.parametrize(("make", "shape"), [(LayerNorm, (2, 40_003)), (RMSNorm, (1030, 24))])
    def test_long_rows_and_many_rows(self, target, make, shape):
        torch.manual_seed(0)
        x = 1e4 + torch.randn(shape)
        x[0, 0] = 1e7
        check_step(target, randomized(make(shape[1], 1e-5)), x, torch.randn(shape))

    def test_a_huge_constant_gives_zero(self, target):
        assert not target.run(LayerNorm(37), torch.full((2, 37), 12345678.0)).any()

    def test_squares_that_overflow_half_precision(self, target):
        x = torch.tensor([[6e4, -6e4, 6e4, -6e4]], dtype=torch.float16)
        assert target.run(RMSNorm(4), x).tolist() == [[1, -1, 1, -1]]

    @pytest.mark.parametrize("make", [LayerNorm, RMSNorm])
    def test_nan_stays_in_its_row(self, target, make):
        y = target.run(make(2), torch.tensor([[1, math.nan], [1, 2]]))
        assert y.isnan().tolist() == [[True, True], [False, False]]

    def test_no_rows(self, target):
        layer = LayerNorm(3)
        y, dx = target.run(layer, torch.empty(0, 3), grad=torch.empty(0, 3))
        assert y.shape == dx.shape == (0, 3)
        assert layer.weight.grad.tolist() == [0, 0, 0]
