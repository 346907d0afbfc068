"""The layers' state and options."""

import copy
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

from normlab_kernels import BatchNorm1d, BatchNorm2d, DynamicTanh, GroupNorm, LayerNorm, OnlineBatchNorm
from normlab_kernels.row_norm import SampleRMSNorm
from tests.kernels.contract.harness import randomized


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
@pytest.mark.parametrize(
    ("ours", "theirs", "shape"),
    [
        (BatchNorm1d, nn.BatchNorm1d, (8, 5)),
        (BatchNorm1d, nn.BatchNorm1d, (8, 5, 3)),
        (BatchNorm2d, nn.BatchNorm2d, (8, 5, 3, 3)),
    ],
)
def test_state_dicts_go_both_ways_and_training_agrees(ours, theirs, shape, options):
    stock, layer = randomized(theirs(5, **options)), ours(5, **options)
    layer.load_state_dict(stock.state_dict())
    for x in torch.randn(3, *shape):
        assert_close(layer(x), stock(x))
    assert_close(layer.state_dict(), stock.state_dict())
    fresh = theirs(5, **options)
    fresh.load_state_dict(layer.state_dict())
    assert_close(layer.eval()(x), fresh.eval()(x))


def test_without_a_bias():
    layer = BatchNorm1d(3, bias=False)
    layer.reset_parameters()
    assert [name for name, _ in layer.named_parameters()] == ["weight"]


def test_update_bn_finds_the_layers_and_spares_a_frozen_one():
    frozen, layer = randomized(BatchNorm1d(3, frozen=True)), BatchNorm1d(3)
    kept, batches = copy.deepcopy(frozen.state_dict()), torch.randn(4, 16, 3)
    update_bn(batches, nn.Sequential(layer, frozen))
    assert_close(layer.running_mean, batches.mean((0, 1)))
    assert_close(frozen.state_dict(), kept)


def test_an_initial_variance_of_zero_multiplies_an_untrained_output_by_316():
    layer = BatchNorm1d(1, initial_variance=0).eval()
    assert layer(torch.ones(1, 1)).item() == pytest.approx(316.2278)
    layer.running_var.fill_(5)
    layer.reset_running_stats()
    assert layer.running_var.item() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer_class", [BatchNorm1d, OnlineBatchNorm])
def test_buffers_stay_float32_in_a_half_precision_model(layer_class, dtype):
    layer = layer_class(3)
    layer.running_mean.fill_(1.0001)
    nn.Sequential(layer).to(dtype)
    assert torch.equal(layer.running_mean, torch.full((3,), 1.0001))
    layer(torch.randn(4, 3, dtype=dtype)).sum().backward()
    assert layer.weight.grad.dtype == dtype
    assert BatchNorm1d(3, dtype=dtype).running_var.dtype == torch.float32


def test_repr_names_what_differs_from_pytorch():
    assert repr(BatchNorm2d(3, activation="relu")).endswith("track_running_stats=True, activation='relu')")


def test_a_model_pickled_by_the_first_release_trains_and_evaluates_alike():
    saved = torch.load(Path(__file__).with_name("pickled_by_0.1.0.pt"), weights_only=False)
    model = saved["model"]
    assert isinstance(model[0], nn.BatchNorm2d)
    assert_close(model(saved["x"]), saved["trained"])
    assert_close(model.eval()(saved["x"]), saved["evaluated"])


@pytest.mark.parametrize("layer_class", [BatchNorm1d, OnlineBatchNorm])
def test_assigned_buffers_are_widened(layer_class):
    layer, state = layer_class(3), layer_class(3).state_dict()
    layer.load_state_dict(state | {"running_var": state["running_var"].bfloat16()}, assign=True)
    assert layer.running_var.dtype == torch.float32


@pytest.mark.parametrize("channels_first", [False, True])
def test_dynamic_tanh(channels_first):
    layer, x = DynamicTanh(2, channels_first=channels_first), torch.tensor([[[2.0, 0.0], [0.0, -4.0]]])
    layer.load_state_dict({"weight": torch.tensor([2, 3]), "bias": torch.tensor([0, 1])}, strict=False)
    bias = torch.tensor([0.0, 1.0]).view((2, 1) if channels_first else (2,))
    expected = torch.tensor([[[2 * 0.761594, 0], [0, -3 * 0.964028]]]) + bias
    for each in (layer, torch.jit.script(layer)):
        torch.testing.assert_close(each(x), expected)


def test_group_norm_is_right_at_a_large_mean_in_channels_last():
    x = (1e4 + torch.randn(2, 8, 9, 9)).contiguous(memory_format=torch.channels_last)
    y = GroupNorm(2, 8)(x)
    assert y.stride() == x.stride()
    torch.testing.assert_close(y, torch.group_norm(x.double().contiguous(), 2).float())


def test_only_a_large_layer_norm_is_worth_our_kernel():
    assert LayerNorm(64)(torch.ones(8, 64)).grad_fn.name() == "NativeLayerNormBackward0"
    assert LayerNorm(64)(torch.ones(2048, 64)).grad_fn.name() == "RowNormFunctionBackward"


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_rms_norm_over_a_sample_has_a_weight_for_each_channel(layout):
    layer, x = SampleRMSNorm(3, 0.1, affine=True), torch.randn(2, 3, 4, 5).contiguous(memory_format=layout)
    torch.nn.init.normal_(layer.weight)
    expected = x / (x.square().mean((1, 2, 3), keepdim=True) + 0.1).sqrt() * layer.weight.view(3, 1, 1)
    results = [(y, y.stride(), torch.autograd.grad(y, layer.weight, x)) for y in (layer(x), expected)]
    torch.testing.assert_close(*results)


def test_padding_counts_for_nothing_in_a_whole_samples_rms_norm():
    layer, lengths = SampleRMSNorm(3, 1e-5, affine=True), [5, 2, 0]
    mask = torch.arange(5) < torch.tensor(lengths)[:, None]
    x = torch.randn(3, 3, 5).masked_fill(~mask[:, None], math.nan).requires_grad_()

    y = layer(x, mask)
    y.backward(x.detach())

    for sample, length in enumerate(lengths[:2]):
        torch.testing.assert_close(y[sample, :, :length], layer(x[sample, None, :, :length])[0])
    assert not torch.cat([y, x.grad], 1).masked_select(~mask[:, None]).any()
    assert layer.weight.grad.isfinite().all()
    torch.testing.assert_close(torch.export.export(layer, (x, mask)).module()(x, mask), y)
