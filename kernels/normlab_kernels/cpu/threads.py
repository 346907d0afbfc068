"""Runs passes on PyTorch's threads. This holds the only parallel loop, which is slow to compile."""

import functools
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import numba
import torch
from llvmlite import ir
from numba import types

from normlab_kernels.cpu import tuning
from normlab_kernels.cpu.compiler import disk_cache, inlined, numba_settings
from normlab_kernels.cpu.simd import Emitter, primitive

# The addresses of the passes that reduce, combine, apply and finish, which run in this order. 0 is no pass.
Passes = tuple[int, int, int, int]

_this_thread = threading.local()
_workqueue_lock = threading.Lock()


class Launch(NamedTuple):
    """How a job is cut into tiles, each of `block` channels and `span` parts.

    A tile goes through the first three passes while it is in cache. The last pass runs once, on everything.
    Threads share the tiles, cutting their channels at multiples of `grain`. Where that would leave some idle,
    or with `whole_rows`, they share the parts instead, and one thread combines between the other two passes.
    """

    reduce: int
    combine: int
    apply: int
    finish: int
    channels: int
    block: int
    grain: int
    parts: int
    span: int
    whole_rows: int
    values: int

    @classmethod
    def by_parts(cls, passes: Passes, parts: int, values: int) -> Self:
        return cls(*passes, channels=1, block=1, grain=1, parts=parts, span=1, whole_rows=0, values=values)


def run(job: bytes, launch: Launch) -> None:
    threads = torch.get_num_threads() if launch.values >= tuning.PARALLEL_VALUES else 1
    if threads == 1:
        _run_serially(job, *launch)
        return
    with _launch_guard():
        # Numba keeps this count for each thread, and setting it takes longer than a small launch.
        if getattr(_this_thread, "count", None) != threads:
            numba.set_num_threads(min(threads, numba_settings.NUMBA_NUM_THREADS))
            _this_thread.count = threads
        _run_in_parallel(job, threads, *launch)


@functools.cache
def layer() -> str:
    # Starting the `omp` layer sets the thread count of the OpenMP runtime that it shares with PyTorch.
    count = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
    return str(numba.threading_layer())  # type: ignore[attr-defined]


@functools.cache
def _launch_guard() -> AbstractContextManager[object]:
    # `workqueue` aborts the process when two threads launch at once.
    return _workqueue_lock if layer() == "workqueue" else nullcontext()


@primitive(types.int64)
def _address(e: Emitter) -> Any:
    """_address(bytes)."""
    data = e.context.make_array(e.types[0])(e.context, e.builder, e.values[0]).data
    return e.builder.ptrtoint(data, ir.IntType(64))


@primitive(types.none)
def _call(e: Emitter) -> Any:
    """_call(pass's address, job's address, first channel, end channel, first part, end part)."""
    function, job, *tile = (e.scalar(position, types.int64) for position in range(6))
    job = e.builder.inttoptr(job, ir.IntType(8).as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [job.type, *(bound.type for bound in tile)])
    with e.builder.if_then(e.builder.icmp_unsigned("!=", function, function.type(0))):
        e.builder.call(e.builder.inttoptr(function, kind.as_pointer()), [job, *tile])
        e.builder.fence("seq_cst")  # streamed stores are not ordered by themselves
    return e.context.get_dummy_value()


@inlined
def _sweep(job: int, passes: tuple[int, int, int], cuts: tuple[int, ...], first: int, end: int) -> None:
    """Take these shares through the passes. A share is a grain of channels in a span of parts."""
    channels, block, grain, parts, span = cuts
    across, most = (channels + grain - 1) // grain, (block + grain - 1) // grain
    while first < end:
        row, share = divmod(first, across)
        count = min(across - share, end - first, most)
        end_channel, end_part = min((share + count) * grain, channels), min((row + 1) * span, parts)
        for function in passes:
            _call(function, job, share * grain, end_channel, row * span, end_part)
        first += count


def _serially(job: bytes, *launch: int) -> None:
    reduce, combine, apply, finish, channels, block, grain, parts, span, _, _ = launch
    shares = (channels + grain - 1) // grain * ((parts + span - 1) // span)
    _sweep(_address(job), (reduce, combine, apply), (channels, block, grain, parts, span), 0, shares)
    _call(finish, _address(job), 0, channels, 0, parts)


def _in_parallel(job: bytes, threads: int, *launch: int) -> None:
    reduce, combine, apply, finish, channels, block, grain, parts, span, whole_rows, _ = launch
    address, shares = _address(job), (channels + grain - 1) // grain * ((parts + span - 1) // span)
    staged = (whole_rows != 0 or shares < threads) and parts >= min(threads, shares)
    shares = parts if staged else shares
    for stage in range(2 if staged else 1):
        if stage:
            _call(combine, address, 0, channels, 0, parts)
        shared = apply if stage else reduce
        if staged and not shared:
            continue
        for index in numba.prange(threads):
            thread: Any = numba.int64(index)  # prange counts unsigned, which would mix into floats
            first, end = shares * thread // threads, shares * (thread + 1) // threads
            if not staged:
                _sweep(address, (reduce, combine, apply), (channels, block, grain, parts, span), first, end)
            elif first < end:
                _call(shared, address, 0, channels, first, end)
    _call(finish, address, 0, channels, 0, parts)


with disk_cache("launch") as _cache:
    _run_serially = numba.njit(nogil=True, cache=_cache, error_model="numpy")(_serially)
    _run_in_parallel = numba.njit(nogil=True, cache=_cache, error_model="numpy", parallel=True)(_in_parallel)
