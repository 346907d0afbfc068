"""Each operation of a back end, forward and backward, as a function from inputs to named results.

The residual stands in for y as the ReLU's mask, so that a value within rounding of zero cannot fall on
different sides for two back ends.
"""

import math
from typing import NamedTuple

import torch

from normlab_kernels import reference
from normlab_kernels.backend import (
    BatchNormOptions,
    Control,
    OnlineOptions,
    RowNormOptions,
    Running,
    VectorNormOptions,
)

# Half precision only rounds the outputs, by at most half a unit in the last place on either side.
ROUNDING = {torch.float64: 0, torch.float32: 0, torch.bfloat16: 2**-7, torch.float16: 2**-10}


class Inputs(NamedTuple):
    x: torch.Tensor
    residual: torch.Tensor
    grad: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor

    @classmethod
    def random(cls, shape, dtype=torch.float32, channels_last=False, offset=0):
        """`offset` moves the activations off their alignment, by that many values."""
        generator = torch.Generator().manual_seed(0)

        def activation(mean):
            values = (torch.randn(offset + math.prod(shape), generator=generator) + mean).to(dtype)[offset:]
            if channels_last:
                return values.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
            return values.view(shape)

        weight, bias = torch.randn(2, shape[1], generator=generator)
        return cls(activation(2), activation(0), activation(0.5), weight.clone(), bias.clone())

    def to(self, device):
        return Inputs(*(tensor.to(device) for tensor in self))

    def running(self):
        batches = torch.tensor(3, device=self.x.device)
        return Running(self.bias + 1, self.weight.square() + 0.5, batches)


def batch_norm(backend, inputs, fusion="add_relu", groups=1, training=True):
    x, residual, grad, weight, bias = inputs
    running = inputs.running()
    options = BatchNormOptions(1e-5, None, fusion != "none", training, groups)
    residual = residual if fusion == "add_relu" else None
    y, statistics = backend.batch_norm_forward(x, residual, weight, bias, running, options)
    gradients = backend.batch_norm_backward(grad, x, residual, weight, bias, statistics, options)
    return {"y": y, **running._asdict(), **gradients._asdict()}


def ghost_batch_norm(backend, inputs):
    return batch_norm(backend, inputs, "relu", groups=math.gcd(len(inputs.x), 6))


def eval_batch_norm(backend, inputs):
    return batch_norm(backend, inputs, "relu", training=False)


def across_ranks(backend, inputs, masked=False):
    """One rank's side, beside an empty rank and a rank that holds the same values plus one."""
    x, residual, grad, weight, bias = inputs
    running = inputs.running()
    options = BatchNormOptions(1e-5, 0.1, relu=True, batch_statistics=True)
    mask = (grad[:, 0] > 0).float().contiguous() if masked else None
    mine = backend.channel_moments(x, mask)
    moments = torch.stack([torch.zeros_like(mine), mine, mine + mine.new_tensor([[0], [1], [0]])])
    y, statistics = backend.batch_norm_forward(x, residual, weight, bias, running, options, moments, mask)
    sums = backend.gradient_sums(grad, x, residual, weight, bias, statistics, options, mask)
    dx, residual_grad, *_ = backend.batch_norm_backward(
        grad, x, residual, weight, bias, statistics, options, 2 * sums, mask
    )
    results = {
        "mean": mine[1],
        "m2": mine[2],
        "sums": sums[1:],
        "counts": torch.stack([mine[0], sums[0]]).long(),
    }
    return results | {"y": y, "dx": dx, "residual": residual_grad, "running": torch.stack(running[:2])}


def online(backend, inputs, controlled=True):
    x, residual, grad, weight, bias = inputs
    running, control = inputs.running(), Control(bias.clone(), weight.clone())
    options = OnlineOptions(1e-5, 0.1, relu=True, track_variance=True)
    y, statistics = backend.online_forward(x, residual, weight, bias, running, options)
    gradients = backend.online_backward(
        grad, x, residual, weight, bias, statistics, control if controlled else None, options
    )
    return {"y": y, **running._asdict(), **control._asdict(), **gradients._asdict()}


def uncontrolled_online(backend, inputs):
    return online(backend, inputs, controlled=False)


def normalize_scale(backend, inputs, p=2.0):
    options = VectorNormOptions(p, 1e-10, whole_sample=False)
    dx, weight_grad = backend.vector_norm_backward(inputs.grad, inputs.x, inputs.weight, options)
    return {
        "y": backend.vector_norm_forward(inputs.x, inputs.weight, options),
        "x": dx,
        "weight": weight_grad,
    }


def cubic_normalize_scale(backend, inputs):
    return normalize_scale(backend, inputs, p=3.0)


def maximum_normalize_scale(backend, inputs):
    return normalize_scale(backend, inputs, p=math.inf)


def l2_norm(backend, inputs):
    options = VectorNormOptions(2.0, 0.0, whole_sample=True)
    dx, _ = backend.vector_norm_backward(inputs.grad, inputs.x, None, options)
    return {"y": backend.vector_norm_forward(inputs.x, None, options), "x": dx}


def layer_norm(backend, inputs, centred=True):
    """Over rows as long as a sample, in the order of memory."""
    x, residual, grad = (
        each.as_strided((len(each), each[0].numel()), (each[0].numel(), 1)) for each in inputs[:3]
    )
    if x.shape[1] < 2:
        return {}
    weight, bias = residual[0].float().clone(), grad[0].float().clone() if centred else None
    options = RowNormOptions(x.shape[1], 1e-5, centred, rounds_before_weight=False)
    y, stream, statistics = backend.row_norm_forward(x, residual if centred else None, weight, bias, options)
    gradients = backend.row_norm_backward(grad, residual, stream, weight, bias, statistics, options)
    return {"y": y, "stream": stream, **dict(zip(("x", "weight", "bias"), gradients, strict=True))}


def rms_norm(backend, inputs):
    return layer_norm(backend, inputs, centred=False)


def masked_group_norm(backend, inputs):
    x, residual, grad, weight, bias = inputs
    options = BatchNormOptions(
        1e-5, 0, False, True, len(x), silu=True, group_channels=math.gcd(x.shape[1], 4)
    )
    mask = (residual[:, 0] > -2).float().contiguous()
    y, statistics = backend.batch_norm_forward(x, None, weight, bias, None, options, None, mask)
    gradients = backend.batch_norm_backward(grad, x, None, weight, bias, statistics, options, None, mask)
    return {"y": y, **gradients._asdict()}


OPERATIONS = [
    masked_group_norm,
    layer_norm,
    rms_norm,
    batch_norm,
    ghost_batch_norm,
    eval_batch_norm,
    across_ranks,
    online,
    uncontrolled_online,
    normalize_scale,
    cubic_normalize_scale,
    maximum_normalize_scale,
    l2_norm,
]


def assert_matches_reference(operation, backend, inputs, device="cpu"):
    expected, actual = operation(reference, inputs), operation(backend, inputs.to(device))
    for name, right in expected.items():
        if right is None:
            assert actual[name] is None
        elif not right.is_floating_point():
            assert torch.equal(actual[name].cpu(), right), name
        else:
            torch.testing.assert_close(
                actual[name].cpu(),
                right,
                rtol=ROUNDING[right.dtype],
                atol=1e-5 * max(float(right.abs().max()), 1),
                msg=lambda message, name=name: f"{operation.__name__}, {name}: {message}",
            )
