"""`convert`, `revert`, and the tools that would drop an option of ours."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import normlab_kernels
from normlab_kernels import BatchNorm1d, BatchNorm2d, BatchNorm3d, convert, revert
from tests.kernels.contract.harness import randomized


class Custom(nn.BatchNorm1d):
    pass


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_convert_keeps_parameters_sharing_mode_and_results():
    shared = nn.BatchNorm2d(3, eps=1e-3, momentum=None)
    inner = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(12, affine=False).eval(), Custom(12))
    model = randomized(nn.Sequential(shared, nn.Conv2d(3, 3, 1), shared, inner))
    original, parameters = copy.deepcopy(model), list(model.parameters())

    with pytest.warns(UserWarning, match=r"Custom is a subclass.*: 3\.2"):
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


def test_every_kind_of_layer_shares_statistics_when_asked():
    model = nn.ModuleList([nn.BatchNorm3d(3), nn.SyncBatchNorm(3), nn.LazyBatchNorm2d()])
    convert(model, statistics_group_size=2)[2](torch.randn(2, 3, 2, 2))
    assert (type(model[0]), type(model[2])) == (BatchNorm3d, BatchNorm2d)
    assert [layer.statistics_group_size for layer in model] == [2, 2, 2]
    assert convert(nn.SyncBatchNorm(3)).statistics_group_size == 0


def test_a_layer_that_is_left_is_named_with_the_reason():
    model = nn.ModuleDict(
        {"grouped": nn.SyncBatchNorm(3, process_group=object()), "clash": nn.BatchNorm1d(3)}
    )
    model.clash.frozen = True
    with pytest.warns(UserWarning, match="statistics_group_size does not apply") as caught:
        convert(model, statistics_group_size=0)
    assert str(caught[0].message).splitlines()[1:] == [
        "  it has a process group of its own: grouped",
        "  it has its own `frozen`: clash",
    ]
    assert [type(layer) for layer in model.values()] == [nn.SyncBatchNorm, nn.BatchNorm1d]


def test_a_refused_conversion_changes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(3), BatchNorm1d(3, ghost_batch_size=2))
    with pytest.raises(ValueError, match="ghost"):
        convert(model, statistics_group_size=0)
    assert type(model[0]) is nn.BatchNorm1d


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_revert_gives_back_the_model_as_it_was(dtype):
    layers = [nn.BatchNorm2d(3), nn.ReLU(), nn.SyncBatchNorm(3), nn.Flatten(), nn.LazyBatchNorm1d()]
    model = nn.Sequential(*layers).to(dtype)
    before = [(type(module), set(vars(module))) for module in model.modules()]
    assert revert(convert(model, fuse=True, verbose=False)) is model
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    assert model[0].running_mean.dtype == model(torch.randn(4, 3, 2, 2, dtype=dtype)).dtype == dtype


def test_revert_keeps_what_a_layer_computes():
    model = nn.Sequential(BatchNorm1d(3, statistics_group_size=0), BatchNorm1d(3, activation="relu"))
    x = torch.randn(4, 3)
    expected = model(x)
    with pytest.warns(UserWarning, match="has no activation='relu': 1"):
        revert(model)
    assert [type(layer) for layer in model] == [nn.SyncBatchNorm, BatchNorm1d]
    assert_close(model(x), expected)


@pytest.mark.parametrize(
    "option",
    [
        {"activation": "relu"},
        {"max_pool": True},
        {"frozen": True},
        {"ghost_batch_size": 2},
        {"bessel": "both"},
    ],
    ids=str,
)
def test_convert_sync_batchnorm_is_refused_where_it_would_drop_an_option(option):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), BatchNorm2d(3, **option))
    with pytest.raises(ValueError, match=f"would drop {next(iter(option))}="):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert type(model[1]) is BatchNorm2d

    model[1] = nn.SyncBatchNorm(3)  # A new layer is the user's own choice.


def test_the_other_norms_are_converted_and_reverted():
    layers = [nn.LayerNorm(3), nn.RMSNorm(3), nn.GroupNorm(1, 3), nn.InstanceNorm1d(3), nn.InstanceNorm3d(3)]
    before = [(type(layer), set(vars(layer))) for layer in layers]
    model = convert(nn.ModuleList(layers), statistics_group_size=0)
    assert [type(layer) for layer in model] == [getattr(normlab_kernels, cls.__name__) for cls, _ in before]

    model.append(normlab_kernels.GroupNorm(1, 3, activation="silu"))
    with pytest.warns(UserWarning, match="has no activation='silu': 5"):
        revert(model)
    assert [(type(layer), set(vars(layer))) for layer in model[:5]] == before
