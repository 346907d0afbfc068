"""Compiles each pass on first use, once for each setting of its flags, so that its loops test none of them.

A pass is a C function of a job and a tile. Passes meet only through their addresses, so layers share them.
Numba takes seconds to turn a pass into LLVM IR, and does so once for each dtype. A variant inlines that IR
behind a copy of the job whose flags are constants, which takes a tenth of a second.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from normlab_kernels.cpu.compiler import OPTIONS, PIECE_OPTIONS, disk_cache
from normlab_kernels.cpu.jobs import JobType
from normlab_kernels.cpu.simd import Emitter, primitive

# Called as (job, first channel, end channel, first part, end part).
Pass: TypeAlias = Callable[[Any, int, int, int, int], None]
# Whether each of these fields of a job is other than 0.
Flags: TypeAlias = tuple[tuple[str, bool], ...]

_TILE = (types.int64,) * 4
_FLAG_NAMES: dict[Pass, list[str]] = {}
_I64 = ir.IntType(64)


def specialized(flags: str) -> Callable[[Pass], Pass]:
    """Name the booleans and the optional addresses that a pass tests in its loops."""

    def note(function: Pass) -> Pass:
        _FLAG_NAMES[function] = flags.split()
        return function

    return note


def address_of(function: Pass, job: Any, dtype: torch.dtype) -> int:
    """Of the variant for jobs whose flags are like this one's."""
    flags = tuple((name, bool(getattr(job, name))) for name in _FLAG_NAMES.get(function, ()))
    return int(compiled(function, job.__class__, dtype, flags).address)


@functools.cache
def compiled(function: Pass, job_class: type, dtype: torch.dtype, flags: Flags) -> Any:
    variant = _Variant(function, JobType(job_class, str(dtype).removeprefix("torch.")), flags)
    # A folder for each signature: processes that add different ones to one index can mix up their files.
    with disk_cache(variant.name) as cache:
        return numba.cfunc(types.void(variant, *_TILE), cache=cache, **OPTIONS)(_entry)


class _Variant(types.Type):
    """A pointer to a job, whose type also tells the pass and the flags."""

    def __init__(self, function: Pass, job: JobType, flags: Flags) -> None:
        self.function, self.job, self.flags = function, job, flags
        module = function.__module__.rpartition(".")[2]
        super().__init__(
            "-".join([job.dtype, module, function.__name__, *(name for name, on in flags if on)])
        )


@register_model(_Variant)
class _VariantModel(models.PrimitiveModel):
    def __init__(self, manager: Any, variant: _Variant) -> None:
        super().__init__(manager, variant, _I64.as_pointer())  # type: ignore[no-untyped-call]

    def from_argument(self, builder: Any, value: Any) -> Any:
        builder.function.attributes.add("optsize")  # as for any job
        return value


def _entry(job: Any, first_channel: int, end_channel: int, first_part: int, end_part: int) -> None:
    _inlined_pass(job, first_channel, end_channel, first_part, end_part)


@primitive(types.none)
def _inlined_pass(e: Emitter) -> Any:
    builder, variant, (job, *tile) = e.builder, e.types[0], e.values
    flags, copy = dict(variant.flags), cgutils.alloca_once(builder, _I64, len(variant.job.fields))
    for place, (name, kind) in enumerate(variant.job.fields.items()):
        value = builder.load(builder.gep(job, [_I64(place)]))
        if flags.get(name) and kind != types.int64:  # an address, which is present
            e.call("llvm.assume", ir.VoidType(), builder.icmp_unsigned("!=", value, _I64(0)))
        elif name in flags:
            value = _I64(int(flags[name]))
        builder.store(value, builder.gep(copy, [_I64(place)]))
    general = _general(variant.function, variant.job)
    e.context.add_linking_libs([general.library])
    e.context.call_internal(builder, general.fndesc, general.signature, [copy, *tile])
    return e.context.get_dummy_value()


@functools.cache
def _general(function: Pass, job: JobType) -> Any:
    with disk_cache(job.dtype) as cache:
        piece = numba.njit([(job, *_TILE)], cache=cache, **OPTIONS, **PIECE_OPTIONS)(function)
    return piece.overloads[job, *_TILE]
