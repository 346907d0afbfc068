"""Layer norm and RMS norm as one pass in each direction."""

import functools

import torch
from torch import Tensor

from normlab_kernels.backend import RowNormOptions
from normlab_kernels.cpu import rows, threads, tuning
from normlab_kernels.cpu.allocation import result_like, scratch
from normlab_kernels.cpu.jobs import Packer, packer
from normlab_kernels.cpu.plan import power_of_two_within, suits_streaming
from normlab_kernels.cpu.threads import Launch
from normlab_kernels.cpu.variants import address_of


def row_norm_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, options: RowNormOptions
) -> tuple[Tensor, Tensor, Tensor]:
    count = x.numel() // options.length
    pack, launch = _plan(
        count, x.dtype, options, False, residual is not None, weight is not None, bias is not None
    )
    y, statistics = result_like(x), x.new_empty((3, count), dtype=torch.float32)
    stream = x if residual is None else result_like(x)
    job = pack(
        x.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        statistics.data_ptr(),
        y.data_ptr(),
        0 if residual is None else residual.data_ptr(),
        stream.data_ptr(),
        0 if bias is None else bias.data_ptr(),
    )
    threads.run(job, launch)
    return y, stream, statistics


def row_norm_backward(
    grad: Tensor,
    stream_grad: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    options: RowNormOptions,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    count = x.numel() // options.length
    pack, launch = _plan(
        count, x.dtype, options, True, stream_grad is not None, weight is not None, bias is not None
    )
    dx = result_like(x)
    grad_weight = None if weight is None else torch.empty_like(weight)
    grad_bias = None if bias is None else torch.empty_like(bias)
    job = pack(
        x.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        statistics.data_ptr(),
        dx.data_ptr(),
        0 if stream_grad is None else stream_grad.data_ptr(),
        grad.data_ptr(),
        scratch(launch.parts * options.length),
        0 if grad_weight is None else grad_weight.data_ptr(),
        0 if grad_bias is None else grad_bias.data_ptr(),
    )
    threads.run(job, launch)
    return dx, grad_weight, grad_bias


@functools.lru_cache(maxsize=1024)
def _plan(
    count: int, dtype: torch.dtype, options: RowNormOptions, backward: bool, *optional: bool
) -> tuple[Packer, Launch]:
    """`optional` says whether there is something to add, a weight and a bias."""
    length, (added, weight, bias) = options.length, optional
    worthwhile = min(count * length // tuning.PART_VALUES, tuning.MAX_SPLITS, count)
    parts = power_of_two_within(worthwhile)
    bundle = max(tuning.ROW_BUNDLE_VALUES // length, 1)
    if backward:
        # Each part has sums of its own, as long as two rows.
        parts = min(parts, power_of_two_within(count // tuning.WEIGHT_SUM_ROWS))
        parts = max(parts, -(-count // tuning.WEIGHT_SUM_DEPTH))
    streams = suits_streaming(count * length, length, dtype)
    job = rows.Job(count, length, parts, bundle, bundle * length, streams, *options[1:])
    job = job._replace(added=added, weight=weight, bias=bias, grad_bias=bias)
    if backward:
        fields = "grad sums grad_weight grad_bias"
        finish = address_of(rows.parameter_gradients, job, torch.float32)
        passes = (address_of(rows.input_gradient, job, dtype), 0, 0, finish)
    else:
        fields, passes = "stream bias", (address_of(rows.output, job, dtype), 0, 0, 0)
    pack = packer(job, f"x weight statistics result added {fields}")
    return pack, Launch.by_parts(passes, parts, count * length)
