"""The vector norms as one pass in each direction."""

import functools
from typing import NamedTuple

from torch import Tensor

from normlab_kernels.backend import VectorNormOptions
from normlab_kernels.cpu import norms, threads, tuning
from normlab_kernels.cpu.allocation import result_like
from normlab_kernels.cpu.bundles import Job
from normlab_kernels.cpu.jobs import packed
from normlab_kernels.cpu.plan import address
from normlab_kernels.cpu.simd import LANES
from normlab_kernels.cpu.variants import Pass, address_of
from normlab_kernels.geometry import Vectors


def vector_norm_forward(x: Tensor, weight: Tensor | None, options: VectorNormOptions) -> Tensor:
    walk, y = _walk(Vectors.of(x, options.whole_sample)), result_like(x)
    job = Job(*walk, options.p, options.eps, x.data_ptr(), address(weight), y.data_ptr())
    _run(norms.euclidean_output if options.p == 2 else norms.general_output, job, x)
    return y


def vector_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, options: VectorNormOptions
) -> tuple[Tensor, Tensor | None]:
    walk, dx = _walk(Vectors.of(x, options.whole_sample)), result_like(x)
    sums = None if weight is None else weight.new_zeros((walk.parts, walk.length, 1 if walk.rows else LANES))
    addresses = (x.data_ptr(), address(weight), dx.data_ptr(), grad.data_ptr(), address(sums))
    job = Job(*walk, options.p, options.eps, *addresses)
    _run(norms.euclidean_gradient if options.p == 2 else norms.general_gradient, job, x)
    return dx, None if sums is None else sums.sum(0).sum(1)


class _Walk(NamedTuple):
    """The leading fields of a `Job`."""

    outer: int
    length: int
    inner: int
    rows: bool
    bundle_size: int
    bundles: int
    parts: int
    steps: int
    stride: int
    ahead: int


@functools.lru_cache(maxsize=1024)
def _walk(vectors: Vectors) -> _Walk:
    outer, length, inner = vectors
    if inner == 1:
        size = max(1, min(tuning.BUNDLE_VALUES // length, LANES))
        bundles, walks = -(-outer // size), outer
        steps, stride, ahead = -(-length // LANES), LANES, tuning.ROW_PREFETCH_VALUES
    else:
        size = LANES
        bundles = walks = outer * -(-inner // LANES)
        steps, stride, ahead = length, inner, tuning.COLUMN_PREFETCH_VALUES
    parts = min(bundles, max(walks // tuning.WEIGHT_SUM_DEPTH, tuning.MIN_VECTOR_PARTS))
    return _Walk(outer, length, inner, inner == 1, size, bundles, parts, steps, stride, ahead)


def _run(function: Pass, job: Job, x: Tensor) -> None:
    passes = (address_of(function, job, x.dtype), 0, 0, 0)
    threads.run(packed(job), threads.Launch.by_parts(passes, job.parts, x.numel()))
