"""Runs passes on PyTorch's threads. This holds the only parallel loop, which is slow to compile."""

import functools
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types

from normlab_kernels.cpu import tuning
from normlab_kernels.cpu.compiler import disk_cache, inlined, numba_settings
from normlab_kernels.cpu.simd import Emitter, primitive

# The addresses of up to three passes, which run in this order. 0 is no pass.
Passes = tuple[int, int, int]

_this_thread = threading.local()
_workqueue_lock = threading.Lock()


def available(values: int) -> int:
    """How many threads a job of this size gets."""
    return torch.get_num_threads() if values >= tuning.PARALLEL_VALUES else 1


def run(job: bytes, passes: Passes, channels: int, block: int, parts: int, grain: int, threads: int) -> None:
    """Take each `block` of channels through the passes.

    Threads share the channels, in multiples of `grain`. If that is 0 they share the parts instead, and the
    second pass, which needs all parts, runs on one thread between the other two.
    """
    if threads == 1:
        _run_serially(job, *passes, channels, block, parts)
        return
    with _launch_guard():
        # Numba keeps this count for each thread, and setting it takes longer than a small launch.
        if getattr(_this_thread, "count", None) != threads:
            numba.set_num_threads(min(threads, numba_settings.NUMBA_NUM_THREADS))
            _this_thread.count = threads
        _run_in_parallel(job, *passes, channels, block, parts, grain, threads)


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
    return e.context.get_dummy_value()


@inlined
def _sweep(
    job: int, passes: Passes, first: int, end: int, block: int, first_part: int, end_part: int
) -> None:
    while first < end:
        for function in passes:
            _call(function, job, first, min(first + block, end), first_part, end_part)
        first += block


def _serially(job: bytes, a: int, b: int, c: int, channels: int, block: int, parts: int) -> None:
    _sweep(_address(job), (a, b, c), 0, channels, block, 0, parts)


def _in_parallel(
    job: bytes, a: int, b: int, c: int, channels: int, block: int, parts: int, grain: int, threads: int
) -> None:
    address = _address(job)
    shares = (channels + grain - 1) // grain if grain else parts
    for stage in range(1 if grain else 2):
        if stage:
            _call(b, address, 0, channels, 0, parts)
        shared = c if stage else a
        if not (grain or shared):
            continue
        for index in numba.prange(threads):
            thread: Any = numba.int64(index)  # prange counts unsigned, which would mix into floats
            first, end = shares * thread // threads, shares * (thread + 1) // threads
            if grain:
                _sweep(address, (a, b, c), first * grain, min(end * grain, channels), block, 0, parts)
            else:
                _call(shared, address, 0, channels, first, end)


with disk_cache("launch") as _cache:
    _run_serially = numba.njit(nogil=True, cache=_cache, error_model="numpy")(_serially)
    _run_in_parallel = numba.njit(nogil=True, cache=_cache, error_model="numpy", parallel=True)(_in_parallel)
