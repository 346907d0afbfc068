import math

import pytest
import torch
from hypothesis import strategies as st

from normlab_kernels import L2Norm, NormalizeScale
from tests.kernels.contract import formulas, inputs
from tests.kernels.contract.harness import assert_identical, assert_near, randomized

POWERS = (2.0, 1.0, math.inf, 0.5, 1.5, 3.0, 6.0)


def check_step(target, layer, x, grad_layout=torch.Tensor.contiguous):
    plain = isinstance(layer, L2Norm)
    weight = torch.ones(()) if plain else layer.weight.detach()
    if not plain and layer.size is None:
        weight = formulas.per_channel(weight, x)
    grad = torch.randn(x.shape).to(x.dtype)
    g, w = grad.double(), weight.double()
    vectors = (len(x), -1) if plain or layer.across_spatial else x.shape
    p, eps = (2, 0) if plain else (layer.p, layer.eps)
    results = formulas.vector_norm(x.double().reshape(vectors), (w * g).reshape(vectors), p, eps)
    u, expected_dx, dx_size = (result.view(x.shape) for result in results)
    tiny = torch.finfo(torch.float32).tiny

    y, dx = target.run(layer, x, grad=grad_layout(grad))

    assert y.dtype == dx.dtype == x.dtype
    assert_near(y, w * u, (w * u).abs() + tiny)
    assert_near(dx, expected_dx, dx_size + tiny)
    if not plain:
        dw, dw_size = ((terms).sum_to_size(w.shape) for terms in (g * u, (g * u).abs()))
        expected = layer.grad_scale * (dw + layer.l1 * w.sign() + layer.l2 * w)
        size = layer.grad_scale * (dw_size + layer.l1 + layer.l2 * w.abs()) + tiny
        assert_near(layer.weight.grad.view(w.shape), expected, size)


def draw_input(draw):
    spatial = draw(inputs.spatial_sizes | st.just((2, 3, 2)))
    shape = (draw(st.sampled_from((3, 1, 2, 19))), draw(inputs.channel_counts), *spatial)
    dtype = draw(inputs.dtypes)
    x = inputs.hard_values(draw, shape, dtype)
    if dtype != torch.float16:
        x = x * draw(st.sampled_from((1, 1, 1e-25, 1e25)))
    if draw(st.booleans()):
        x = x * (torch.rand(shape) < 0.5)
        x[-1] = 0
    return draw(inputs.layouts)(x)


class VectorNormContract:
    def test_l2_norm_matches_the_formulas(self, target):
        target.check(lambda draw: check_step(target, L2Norm(), draw_input(draw), draw(inputs.layouts)))

    def test_normalize_scale_matches_the_formulas(self, target):
        def prop(draw):
            x = draw_input(draw)
            broadcasting = st.tuples(*(st.sampled_from((extent, 1)) for extent in x.shape[1:]))
            l1, l2, grad_scale = draw(st.sampled_from(((0, 0, 1), (0.1, 0.3, 2))))
            layer = NormalizeScale(
                x.shape[1],
                p=draw(st.sampled_from(POWERS)),
                eps=draw(st.sampled_from((1e-10, 0, 0.1))),
                scale=1,
                size=draw(st.none() | st.none() | broadcasting),
                across_spatial=draw(st.booleans()),
                l1=l1,
                l2=l2,
                grad_scale=grad_scale,
            )
            check_step(target, randomized(layer), x, draw(inputs.layouts))

        target.check(prop)

    @pytest.mark.parametrize("layout", inputs.DENSE_LAYOUTS)
    @pytest.mark.parametrize("shape", [(2, 3, 101, 103), (3, 300, 9, 9), (5000, 11), (3, 20001)])
    @pytest.mark.parametrize("p", [2, 3])
    def test_long_vectors_and_many_of_them(self, target, layout, shape, p):
        torch.manual_seed(0)
        x = layout(1 + torch.randn(shape))
        check_step(target, randomized(NormalizeScale(shape[1], p)), x)
        check_step(target, randomized(NormalizeScale(shape[1], p, scale=1, across_spatial=True)), x)

    @pytest.mark.parametrize(
        ("size", "dtype"),
        [
            (1e30, torch.float32),
            (3e38, torch.float32),
            (1e-23, torch.float32),
            (1e-44, torch.float32),
            (6e4, torch.float16),
        ],
    )
    def test_no_finite_size_overflows_or_underflows(self, target, size, dtype):
        x = torch.tensor([[size, -size]], dtype=dtype)
        assert_near(target.run(L2Norm(), x), [[math.sqrt(0.5), -math.sqrt(0.5)]])

    @pytest.mark.parametrize("dtype", inputs.DTYPES)
    @pytest.mark.parametrize("layer", [L2Norm(), *(NormalizeScale(3, p) for p in POWERS[:4])], ids=repr)
    def test_a_zero_vector_gives_zeros(self, target, dtype, layer):
        x = torch.zeros(2, 3, dtype=dtype)
        assert_identical(target.run(layer, x, grad=torch.ones_like(x)), (x, x))

    @pytest.mark.parametrize("p", POWERS[:4])
    def test_nan_fills_its_own_vector_only(self, target, p):
        y = target.run(NormalizeScale(3, p), torch.tensor([[1, math.nan, 2], [1, 2, 3]]))
        assert y.isnan().tolist() == [[True] * 3, [False] * 3]

    def test_the_weight_goes_before_the_jacobian(self, target):
        layer = NormalizeScale(2)
        layer.weight.data = torch.tensor([1.0, 2.0])
        _, dx = target.run(layer, torch.tensor([[3.0, 4.0]]), grad=torch.ones(1, 2))
        assert_near(dx, [[-0.064, 0.048]])
        assert_near(layer.weight.grad, [0.6, 0.8])

    @pytest.mark.parametrize(
        ("p", "x", "expected"),
        [(1, [1, -1], [0.5, -0.5]), (16, [300, 300], [2 ** (-1 / 16)] * 2), (200, [1e30, 1e29], [1, 0.1])],
    )
    def test_other_powers(self, target, p, x, expected):
        assert_near(
            target.run(NormalizeScale(2, p, scale=1), torch.tensor([x], dtype=torch.float32)), [expected]
        )

    def test_eps_inside_the_root_shrinks_small_inputs_at_a_large_p(self, target):
        y = target.run(NormalizeScale(1, p=16, scale=1), torch.tensor([[2.0**-10]]))
        assert_near(y, [[2.0**-10 / 1e-10 ** (1 / 16)]])

    @pytest.mark.parametrize("layout", inputs.DENSE_LAYOUTS)
    @pytest.mark.parametrize("across_spatial", [False, True])
    def test_the_first_of_equal_largest_values_takes_the_gradient(self, target, layout, across_spatial):
        torch.manual_seed(0)
        x = torch.randint(-2, 3, (3, 37, 3, 3)).float()
        x[:, 0, 0, 0] = 1
        check_step(target, NormalizeScale(37, math.inf, scale=1, across_spatial=across_spatial), layout(x))

    @pytest.mark.parametrize("shape", [(0, 3), (0, 3, 2, 2), (2, 3, 0)])
    def test_an_empty_input(self, target, shape):
        layer = NormalizeScale(3)
        for module in (L2Norm(), layer):
            y, dx = target.run(module, torch.empty(shape), grad=torch.empty(shape))
            assert y.shape == dx.shape == shape
        assert layer.weight.grad.tolist() == [0, 0, 0]
