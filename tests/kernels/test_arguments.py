"""A wrong option, shape, dtype or device is a ValueError that names it, and never reaches a kernel."""

import math

import pytest
import torch
from torch import nn

from normlab_kernels import (
    BatchNorm1d,
    BatchNorm2d,
    DynamicTanh,
    GroupNorm,
    InstanceNorm1d,
    L2Norm,
    LayerNorm,
    NormalizeScale,
    OnlineBatchNorm,
    RMSNorm,
    use_backend,
)


@pytest.mark.parametrize(
    ("layer", "options", "named"),
    [
        (BatchNorm1d, {"num_features": 0}, "num_features"),
        (BatchNorm1d, {"num_features": 2.5}, "num_features"),
        (BatchNorm1d, {"eps": -1}, "eps"),
        (BatchNorm1d, {"eps": "1e-5"}, "eps"),
        (BatchNorm1d, {"momentum": 1.5}, "momentum"),
        (BatchNorm1d, {"momentum": math.nan}, "momentum"),
        (BatchNorm1d, {"activation": "gelu"}, "activation must be one of None, 'relu'"),
        (BatchNorm1d, {"bessel": True}, "bessel"),
        (BatchNorm1d, {"initial_variance": -1}, "initial_variance"),
        (BatchNorm1d, {"statistics_group_size": -1}, "statistics_group_size"),
        (BatchNorm1d, {"ghost_batch_size": 0}, "ghost_batch_size"),
        (BatchNorm1d, {"ghost_batch_size": 2, "statistics_group_size": 0}, "a ghost batch is local"),
        (BatchNorm1d, {"frozen": True, "track_running_stats": False}, "frozen"),
        (BatchNorm1d, {"max_pool": True}, "max_pool"),
        (BatchNorm1d, {"renorm": True, "track_running_stats": False}, "renorm needs"),
        (BatchNorm1d, {"renorm": True, "ghost_batch_size": 2}, "renorm cannot"),
        (BatchNorm1d, {"renorm_warmup": -1}, "renorm_warmup"),
        (InstanceNorm1d, {"activation": "gelu"}, "None, 'relu', 'silu'"),
        (OnlineBatchNorm, {"momentum": None}, "momentum"),
        (OnlineBatchNorm, {"activation": "tanh"}, "activation"),
        (NormalizeScale, {"p": 0}, "p must be positive"),
        (NormalizeScale, {"p": math.nan}, "p must be positive"),
        (NormalizeScale, {"p": 0.001}, "overflows"),
        (NormalizeScale, {"across_spatial": True}, "needs a scale"),
        (NormalizeScale, {"scale": math.inf}, "scale"),
        (NormalizeScale, {"size": 3}, "size"),
        (NormalizeScale, {"size": (3, 0)}, "size"),
        (NormalizeScale, {"l1": -1}, "l1"),
    ],
)
def test_bad_options(layer, options, named):
    with pytest.raises(ValueError, match=named):
        layer(**{"num_features": 3, **options})


@pytest.mark.parametrize(
    ("layer", "inputs", "named"),
    [
        (BatchNorm1d(3), [torch.ones(2, 4)], "expected 3 channels, got 4"),
        (OnlineBatchNorm(3), [torch.ones(2, 4)], "expected 3 channels, got 4"),
        (NormalizeScale(3), [torch.ones(2, 4)], "expected 3 channels, got 4"),
        (BatchNorm1d(3), [torch.ones(2, 3, 2, 2)], "expected 2D or 3D input"),
        (BatchNorm2d(3), [torch.ones(2, 3)], "expected 4D input"),
        (L2Norm(), [torch.ones(3)], r"\(samples, channels"),
        (L2Norm(), [torch.ones(2, 3, dtype=torch.int64)], "torch.int64"),
        (BatchNorm1d(3), [torch.ones(2, 3), torch.ones(1, 3)], "residual has shape"),
        (BatchNorm1d(3), [torch.ones(2, 3), torch.ones(2, 3, dtype=torch.int8)], "torch.int8"),
        (BatchNorm1d(3), [torch.ones(2, 3), torch.ones(2, 3, device="meta")], "residual is on meta"),
        (BatchNorm1d(3, device="meta"), [torch.ones(2, 3)], "is on meta"),
        (BatchNorm1d(3).double(), [torch.ones(2, 3)], "torch.float64"),
        (BatchNorm1d(3, ghost_batch_size=2), [torch.ones(5, 3)], "2 does not divide the batch of 5"),
        (BatchNorm2d(3, max_pool=True), [torch.ones(2, 3, 1, 4)], "at least 2×2"),
        (LayerNorm(3), [torch.ones(2, 4)], r"last dimensions are \(3,\)"),
        (RMSNorm(3), [torch.ones(2, 3, dtype=torch.int64)], "torch.int64"),
        (RMSNorm(3, device="meta"), [torch.ones(2, 3)], "weight is on meta"),
        (DynamicTanh(3, channels_first=True), [torch.ones(2, 4, 3)], "after the first"),
        (GroupNorm(2, 4), [torch.ones(2, 6, 3)], "expected 4 channels, got 6"),
        (GroupNorm(2, 4, affine=False), [torch.ones(2, 3, 3)], "2 groups do not divide"),
        (GroupNorm(2, 4), [torch.ones(2, 4, 3), torch.ones(2, 3)], "booleans or integers"),
        (InstanceNorm1d(4), [torch.ones(2, 4, 3), torch.ones(2, 4).bool()], r"needs a mask of \(2, 3\)"),
        (
            BatchNorm2d(3, max_pool=True),
            [torch.ones(1, 3, 2, 2), None, False, torch.ones(1)],
            "takes no mask",
        ),
        (NormalizeScale(3, size=(2, 1)), [torch.ones(2, 3, 4)], "does not broadcast"),
        (NormalizeScale(3, size=(2, 3)), [torch.ones(2, 3)], "does not broadcast"),
    ],
)
def test_bad_inputs(layer, inputs, named):
    before = {name: buffer.clone() for name, buffer in layer.named_buffers() if not buffer.is_meta}
    with pytest.raises(ValueError, match=named):
        layer(*inputs)
    assert all(torch.equal(buffer, layer.get_buffer(name)) for name, buffer in before.items())


@pytest.mark.parametrize("layer_class", [BatchNorm1d, OnlineBatchNorm, NormalizeScale])
def test_state_of_the_wrong_size(layer_class):
    for name, tensor in layer_class(3).state_dict(keep_vars=True).items():
        layer, short = layer_class(3), tensor.new_ones(2)
        setattr(layer, name, nn.Parameter(short) if tensor.requires_grad else short)
        with pytest.raises(ValueError, match=name):
            layer(torch.ones(4, 3))


def test_an_unknown_back_end():
    with pytest.raises(ValueError, match="'triton'"), use_backend("triton"):
        pass
