"""The batch norms stand in for PyTorch's."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.testing import assert_close

from normlab_kernels import BatchNorm1d, BatchNorm2d, OnlineBatchNorm, convert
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


def test_convert_keeps_parameters_sharing_mode_and_results():
    class Custom(nn.BatchNorm1d):
        pass

    shared = nn.BatchNorm2d(3, eps=1e-3, momentum=None)
    inner = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(12, affine=False).eval(), Custom(12))
    model = randomized(nn.Sequential(shared, nn.Conv2d(3, 3, 1), shared, inner))
    original, parameters = copy.deepcopy(model), list(model.parameters())

    assert convert(model) is model

    assert [type(layer) for layer in (model[0], inner[1], inner[2])] == [BatchNorm2d, BatchNorm1d, Custom]
    assert model[0] is model[2]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    x = torch.randn(8, 3, 2, 2)
    assert_close(model(x), original(x))
    assert_close(model.state_dict(), original.state_dict())


def test_convert_takes_a_bare_layer_in_half_precision():
    layer = convert(nn.BatchNorm1d(3).bfloat16(), statistics_group_size=0)
    assert (type(layer), layer.statistics_group_size) == (BatchNorm1d, 0)
    assert layer(torch.randn(4, 3).bfloat16()).dtype == torch.bfloat16


def test_convert_shares_the_statistics_of_layers_that_are_already_ours():
    layer = BatchNorm1d(3)

    assert convert(layer, statistics_group_size=0).statistics_group_size == 0
    assert convert(layer).statistics_group_size == 0
    with pytest.raises(ValueError, match="ghost"):
        convert(BatchNorm1d(3, ghost_batch_size=2), statistics_group_size=0)


def test_repr_names_what_differs_from_pytorch():
    assert repr(BatchNorm2d(3, activation="relu")).endswith("track_running_stats=True, activation='relu')")
