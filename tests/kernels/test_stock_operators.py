"""The options and layers that PyTorch lacks, where stock operators stand in for the kernels."""

import copy
import math

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from normlab_kernels import (
    BatchNorm2d,
    DynamicTanh,
    GroupNorm,
    InstanceNorm2d,
    L2Norm,
    LayerNorm,
    NormalizeScale,
    OnlineBatchNorm,
    RMSNorm,
)
from tests.kernels.contract.group_norm import Masked
from tests.kernels.contract.harness import assert_identical, randomized
from tests.kernels.contract.inputs import channels_last
from tests.kernels.contract.row_norm import Adding

BATCH_NORMS = [
    (BatchNorm2d(3, activation="relu", momentum=None), 1),
    (BatchNorm2d(3, activation="relu", bias=False), 2),
    (BatchNorm2d(3, bessel="both", ghost_batch_size=2), 2),
    (BatchNorm2d(3, activation="relu", bessel="none", max_pool=True), 1),
    (BatchNorm2d(3, activation="relu", frozen=True), 2),
]
OTHERS = [
    (OnlineBatchNorm(3, activation="relu").eval(), 2),
    (L2Norm(), 1),
    *((NormalizeScale(3, p, eps=0.1), 1) for p in (0.7, 1, 2, 3.5, math.inf)),
    (NormalizeScale(3, scale=2, across_spatial=True), 1),
    (NormalizeScale(3, size=(1, 1, 2, 1)), 1),
]
MASK = torch.tensor([[1, 1, 1, 1], [1, 0, 1, 1], [0, 0, 0, 0], [1, 1, 0, 1]]).view(4, 2, 2).bool()
MORE = [
    (Masked(BatchNorm2d(3, ghost_batch_size=1, eps=0.1), MASK), 2),
    (Masked(BatchNorm2d(3, activation="relu").eval(), MASK), 2),
    (Masked(GroupNorm(1, 3, eps=0.1, activation="silu"), MASK), 1),
    (InstanceNorm2d(3, eps=0.1, affine=True, activation="silu"), 1),
    (Adding(LayerNorm((2, 2), eps=0.1)), 2),
    (Adding(RMSNorm(2, eps=0.1)), 2),
    (DynamicTanh(3, channels_first=True), 1),
]
RENORM = (Masked(BatchNorm2d(3, renorm=True, renorm_warmup=0), MASK), 1)
REGULARIZED = (NormalizeScale(3, l1=0.1, l2=0.2, grad_scale=3), 1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def prepared(layer, input_count, dtype=torch.float32):
    """With zeros, ties and a sample that is all zeros."""
    inputs = [channels_last((2 * torch.randn(4, 3, 2, 2)).round()).to(dtype) for _ in range(input_count)]
    inputs[0][0] = 0
    return randomized(copy.deepcopy(layer).to(dtype)), [each.requires_grad_() for each in inputs]


def step(layer, inputs, **options):
    y = layer(*inputs)
    grad = torch.linspace(-1, 2, y.numel()).view(y.shape)
    return y, torch.autograd.grad(y, [*inputs, *layer.parameters()], grad, **options), layer.state_dict()


@pytest.mark.parametrize(
    ("layer", "input_count"), [*BATCH_NORMS, *OTHERS, *MORE, REGULARIZED, RENORM], ids=str
)
def test_create_graph_and_torch_func_give_the_kernels_results(layer, input_count):
    layer, inputs = prepared(layer, input_count)
    expected = step(copy.deepcopy(layer), inputs)
    assert_close(step(copy.deepcopy(layer), inputs, create_graph=True), expected, atol=1e-5, rtol=1e-4)

    def loss(inputs, parameters, buffers):
        y = torch.func.functional_call(layer, (parameters, buffers), tuple(inputs))
        return (y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum(), y

    state = dict(layer.named_parameters()), dict(layer.named_buffers())
    (of_inputs, of_parameters), y = torch.func.grad(loss, (0, 1), has_aux=True)(inputs, *state)
    results = y, (*of_inputs, *of_parameters.values()), layer.state_dict()
    assert_close(results, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("layer", "input_count"), [*BATCH_NORMS, *OTHERS, *MORE], ids=str)
def test_second_derivatives_and_forward_mode_match_finite_differences(layer, input_count):
    layer, inputs = prepared(layer, input_count, torch.float64)
    inputs, parameters = (
        [torch.randn_like(each).requires_grad_() for each in inputs],
        dict(layer.named_parameters()),
    )

    def function(*tensors):
        values = dict(zip(parameters, tensors[input_count:], strict=True))
        return torch.func.functional_call(layer, values, tensors[:input_count])

    tensors = (*inputs, *parameters.values())
    assert torch.autograd.gradcheck(
        function, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def test_the_regularizers_leave_forward_mode_and_vmap_alone():
    layer, (x,) = prepared(*REGULARIZED)

    def with_weight(weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert_close(torch.func.jvp(with_weight, (layer.weight,), (layer.weight,))[1], layer(x))
    assert_close(torch.vmap(with_weight)(layer.weight[None])[0], layer(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize(("layer", "input_count"), BATCH_NORMS, ids=str)
def test_a_scripted_layer_keeps_its_options(layer, input_count):
    layer, inputs = prepared(layer, input_count)
    assert_close(
        step(torch.jit.script(copy.deepcopy(layer)), inputs), step(layer, inputs), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    "x",
    [
        1e4 + torch.arange(6.0).view(2, 3, 1, 1) / 7,
        torch.ones(1, 3, 1, 1),
        torch.ones(0, 3, 1, 1),
        torch.full((2, 3, 1, 1), math.inf),
    ],
    ids=["large mean", "one value", "empty", "infinite"],
)
def test_hard_batches_are_treated_as_the_kernels_treat_them(x):
    layer = randomized(BatchNorm2d(3))
    twin = copy.deepcopy(layer)
    with torch.autograd.forward_ad.dual_level():
        y = twin(x)
    assert_close((y, twin.state_dict()), (layer(x), layer.state_dict()), equal_nan=True)


@pytest.mark.parametrize("layer", [L2Norm(), NormalizeScale(3), OnlineBatchNorm(3)], ids=str)
def test_fx_records_every_layer_as_one_call(layer):
    traced = fx.symbolic_trace(nn.Sequential(layer))
    assert [node.op for node in traced.graph.nodes] == ["placeholder", "call_module", "output"]


def test_the_online_layer_refuses_what_it_would_get_wrong():
    layer, (x,) = prepared(OnlineBatchNorm(3), 1)
    with pytest.raises(RuntimeError, match="not a derivative"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="not a derivative"):
        torch.func.grad(lambda x: layer(x).sum())(x)
    with pytest.raises(RuntimeError, match="activation checkpointing"):
        checkpoint(layer, x, use_reentrant=False).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_checkpointing_moves_the_statistics_once(reentrant, nested):
    layer, (x,) = prepared(BatchNorm2d(3, momentum=None), 1)
    plain = copy.deepcopy(layer)

    def inner(x):
        return (checkpoint(layer, x, use_reentrant=False) if nested else layer(x)).sin()

    checkpoint(inner, x, use_reentrant=reentrant).sum().backward()
    plain(x).sin().sum().backward()
    assert_identical((layer.state_dict(), layer.weight.grad), (plain.state_dict(), plain.weight.grad))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_new_forward_pass_during_a_backward_pass_is_no_recomputation(reentrant):
    layer, (x,) = prepared(BatchNorm2d(3), 1)

    def hooked(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(layer)
        return y.sin()

    checkpoint(hooked, x, use_reentrant=reentrant).sum().backward()
    assert layer.num_batches_tracked == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize(
    "layer",
    [
        BatchNorm2d(3, renorm=True, renorm_warmup=0),
        GroupNorm(1, 3, activation="silu"),
        InstanceNorm2d(3, track_running_stats=True, activation="relu"),
    ],
    ids=str,
)
def test_a_mask_is_scripted_compiled_and_exported(layer):
    layer, (x,) = prepared(layer, 1)
    x = x.detach().masked_fill(~MASK[:, None], math.nan)
    torch.compiler.reset()
    for tool in (
        torch.jit.script,
        lambda layer: torch.compile(layer, backend="eager", fullgraph=True),
        lambda layer: torch.export.export(layer, (x,), {"mask": MASK}).module(),
    ):
        plain, changed = copy.deepcopy(layer), tool(copy.deepcopy(layer))
        assert_close(changed(x, mask=MASK), plain(x, mask=MASK), atol=1e-5, rtol=1e-4)
        assert_close([*changed.buffers()], [*plain.buffers()])


def test_renorm_refuses_to_be_recomputed():
    x = torch.randn(4, 3, 2, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="renorm=True cannot train under activation checkpointing"):
        checkpoint(BatchNorm2d(3, renorm=True), x, use_reentrant=False).sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize("tool", [fx.symbolic_trace, torch.jit.script])
@pytest.mark.parametrize("norm", [LayerNorm(2), RMSNorm(2, eps=0.1)], ids=str)
def test_add_and_norm_is_traced_and_scripted(norm, tool):
    layer, inputs = prepared(Adding(norm), 2)
    assert_close(tool(layer)(*inputs), layer(*inputs))
