"""Loads and stores of vectors at bare addresses, converting half precision to float32 on the way.

`count` is how many values are left. At 16 or more the access is whole; below that it touches
nothing past the end, and loads zeros there. So a loop needs no separate tail.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from normlab_kernels.cpu import halves
from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.simd import (
    DOUBLES,
    FLOATS,
    LANES,
    Emitter,
    Vector,
    VectorType,
    constant,
    halves_of,
    primitive,
    suffix,
)

# An integer in Python, and an `AddressType` in compiled code. 0 stands for an absent tensor.
Address: TypeAlias = Any

LINE_BYTES = 64

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED = {"float64": ir.DoubleType(), "float32": ir.FloatType(), "bfloat16": _I16, "float16": _I16}
_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


class AddressType(types.Type):
    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        super().__init__(f"{dtype}_address")


@register_model(AddressType)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, address: AddressType) -> None:
        super().__init__(manager, address, _I64)  # type: ignore[no-untyped-call]


def _loaded_type(address: AddressType, *_: Any) -> VectorType:
    return DOUBLES if address.dtype == "float64" else FLOATS


@primitive(types.boolean)
def present(e: Emitter) -> Any:
    return e.builder.icmp_unsigned("!=", e.values[0], _I64(0))


@primitive(_loaded_type)
def load(e: Emitter) -> Any:
    """load(address, index, count)."""
    builder, count = e.builder, e.scalar(2, types.int64)
    pointer, stored, alignment = _vector_pointer(e)
    with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, partial):
        with whole:
            all_lanes, whole_block = builder.load(pointer, align=alignment), builder.block
        with partial:
            arguments = (pointer, _I32(alignment), e.first_lanes(count), constant(stored.element, 0))
            some_lanes = e.call(f"llvm.masked.load.{suffix(stored)}.p0", stored, *arguments)
            partial_block = builder.block
    values = builder.phi(stored)
    values.add_incoming(all_lanes, whole_block)
    values.add_incoming(some_lanes, partial_block)
    return _decoded(e, values)


@primitive(types.none)
def store(e: Emitter) -> Any:
    """store(address, index, count, vector or scalar)."""
    builder, count = e.builder, e.scalar(2, types.int64)
    pointer, _, alignment = _vector_pointer(e)
    values = _encoded(e, e.vector(3, _loaded_type(*e.types)))
    with builder.if_else(builder.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, partial):
        with whole:
            builder.store(values, pointer, align=alignment)
        with partial:
            _store_in_pieces(builder, values, _pointer(e), count, alignment)
    return e.context.get_dummy_value()


@primitive(types.none)
def stream(e: Emitter) -> Any:
    """stream(address, index, vector): stores a whole cache line of float32 past the caches."""
    stored = e.builder.store(_encoded(e, e.values[2]), _vector_pointer(e)[0], align=LINE_BYTES)
    stored.set_metadata("nontemporal", e.builder.module.add_metadata([_I32(1)]))
    return e.context.get_dummy_value()


@primitive(types.boolean)
def starts_line(e: Emitter) -> Any:
    """starts_line(address, index)."""
    place = e.builder.ptrtoint(_pointer(e), _I64)
    return e.builder.icmp_unsigned("==", e.builder.and_(place, _I64(LINE_BYTES - 1)), _I64(0))


@inlined
def store_result(job: Any, address: Address, index: int, count: int, values: Vector) -> None:
    """An ordinary store first reads its line, which is wasted if the result will not stay in the cache."""
    if job.streams and count >= LANES and starts_line(address, index):
        stream(address, index, values)
    else:
        store(address, index, count, values)


@inlined
def prefetch_result(job: Any, address: Address, index: int) -> None:
    if not job.streams:
        prefetch(address, index)


def _store_in_pieces(builder: Any, values: Any, pointer: Any, count: Any, alignment: int) -> None:
    """Of 8, 4, 2 and 1 lanes, as the count's bits say. AVX2's masked store is slow on AMD's cores."""
    while (half := values.type.count // 2) > 0:
        low, high = halves_of(builder, values)
        taken = builder.and_(count, _I64(half))
        is_taken = builder.icmp_unsigned("!=", taken, _I64(0))
        with builder.if_then(is_taken):
            builder.store(low, builder.bitcast(pointer, low.type.as_pointer()), align=alignment)
        values, pointer = builder.select(is_taken, high, low), builder.gep(pointer, [taken])


@primitive(_loaded_type)
def broadcast(e: Emitter) -> Any:
    """broadcast(address, index): one value, in every lane."""
    return _decoded(e, e.splat(e.builder.load(_pointer(e))))


@primitive(lambda address, _: _loaded_type(address).element)
def load_one(e: Emitter) -> Any:
    """load_one(address, index), in float32 or float64."""
    return e.builder.load(_pointer(e))


@primitive(types.none)
def store_one(e: Emitter) -> Any:
    """store_one(address, index, scalar), in float32 or float64."""
    e.builder.store(e.scalar(2, _loaded_type(*e.types).element), _pointer(e))
    return e.context.get_dummy_value()


@primitive(FLOATS)
def as_stored(e: Emitter) -> Any:
    """as_stored(address, vector): rounded as a store there would round it."""
    return _decoded(e, _encoded(e, e.values[1]))


@primitive(types.none)
def prefetch(e: Emitter) -> Any:
    """prefetch(address, index). Only a hint: the address need not be valid."""
    pointer = e.builder.bitcast(_pointer(e), ir.IntType(8).as_pointer())
    for_reading, into_every_level, of_data = _I32(0), _I32(3), _I32(1)
    e.call("llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_every_level, of_data)
    return e.context.get_dummy_value()


def _pointer(e: Emitter) -> Any:
    base = e.builder.inttoptr(e.values[0], _STORED[e.types[0].dtype].as_pointer())
    return e.builder.gep(base, [e.scalar(1, types.int64)])


def _vector_pointer(e: Emitter) -> tuple[Any, Any, int]:
    stored = ir.VectorType(_STORED[e.types[0].dtype], LANES)
    return e.builder.bitcast(_pointer(e), stored.as_pointer()), stored, _BYTES[e.types[0].dtype]


def _decoded(e: Emitter, values: Any) -> Any:
    return halves.decoded(e, values, e.types[0].dtype)


def _encoded(e: Emitter, values: Any) -> Any:
    return halves.encoded(e, values, e.types[0].dtype)
