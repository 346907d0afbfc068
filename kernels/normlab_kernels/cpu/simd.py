"""Vectors of 16 lanes for Numba: arithmetic, comparisons and reductions.

Left to itself, LLVM vectorizes a loop only behind aliasing checks, at half of AVX-512's width, and not at
all when it is as short as a 7×7 plane. Explicit vectors need no fast-math flags either, so NaN stays NaN
and every sum has one order. On a narrower machine LLVM splits them into the registers that it has.

A scalar that meets a vector takes the vector's element type.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

LANES = 16

# Values that exist only in compiled code, where Numba checks their types.
Vector: TypeAlias = Any
Primitive: TypeAlias = Callable[..., Any]


class VectorType(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"{element}x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))  # type: ignore[no-untyped-call]


FLOATS, DOUBLES, MASK = VectorType(types.float32), VectorType(types.float64), VectorType(types.boolean)


class Emitter:
    """The call that a primitive is writing LLVM IR for."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.types, self.values = context, builder, signature.args, values

    def scalar(self, position: int, kind: Any) -> Any:
        return self.context.cast(self.builder, self.values[position], self.types[position], kind)

    def vector(self, position: int, kind: VectorType) -> Any:
        if self.types[position] == kind:
            return self.values[position]
        return self.splat(self.scalar(position, kind.element))

    def vectors(self) -> list[Any]:
        return [self.vector(position, _shared_type(*self.types)) for position in range(len(self.types))]

    def splat(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, ir.IntType(32)(0))
        return self.builder.shuffle_vector(first, empty, constant(ir.IntType(32), 0))

    def call(self, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments, **flags)

    def lanewise(self, name: str) -> Any:
        vectors = self.vectors()
        return self.call(f"llvm.{name}.{suffix(vectors[0].type)}", vectors[0].type, *vectors)

    def first_lanes(self, count: Any) -> Any:
        """A mask, for a count below `LANES`."""
        narrow = self.splat(self.builder.trunc(count, ir.IntType(32)))
        return self.builder.icmp_signed("<", ir.Constant(narrow.type, list(range(LANES))), narrow)


def constant(element: Any, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, LANES), [value] * LANES)


def suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def primitive(result: Any) -> Callable[[Callable[[Emitter], Any]], Primitive]:
    """Make a function that compiled code can call. `result` is a type, or maps the arguments' to one."""

    def define(emit: Callable[[Emitter], Any]) -> Primitive:
        _define(emit, result, emit, [(types.VarArg(types.Any),)])
        return emit

    return define


def _define(function: Any, result: Any, emit: Callable[[Emitter], Any], patterns: list[Any]) -> None:
    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            kind = result if isinstance(result, types.Type) else result(*arguments)
            return None if kind is None else kind(*map(types.unliteral, arguments))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(Emitter(context, builder, signature, values))

    infer_global(function, types.Function(Typing))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def _shared_type(*arguments: Any) -> Any:
    vectors = {kind for kind in arguments if isinstance(kind, VectorType)}
    return vectors.pop() if len(vectors) == 1 else None


def _define_operators() -> None:
    binary = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]

    def arithmetic(function: Any, instruction: str) -> None:
        _define(function, _shared_type, lambda e: getattr(e.builder, instruction)(*e.vectors()), binary)

    def comparison(function: Any, symbol: str) -> None:
        def result(*arguments: Any) -> Any:
            return MASK if _shared_type(*arguments) else None

        _define(function, result, lambda e: e.builder.fcmp_ordered(symbol, *e.vectors()), binary)

    for function in (operator.add, operator.iadd):
        arithmetic(function, "fadd")
    arithmetic(operator.sub, "fsub")
    arithmetic(operator.or_, "or_")
    arithmetic(operator.mul, "fmul")
    arithmetic(operator.truediv, "fdiv")
    comparison(operator.eq, "==")
    comparison(operator.lt, "<")
    comparison(operator.le, "<=")
    comparison(operator.gt, ">")
    _define(abs, _shared_type, lambda e: e.lanewise("fabs"), [(VectorType,)])


_define_operators()


@primitive(FLOATS)
def floats(e: Emitter) -> Any:
    """floats(scalar): in every lane."""
    return e.vector(0, FLOATS)


@primitive(DOUBLES)
def doubles(e: Emitter) -> Any:
    """doubles(scalar): in every lane."""
    return e.vector(0, DOUBLES)


@primitive(DOUBLES)
def lane_numbers(e: Emitter) -> Any:
    """lane_numbers(): 0 to 15."""
    return ir.Constant(ir.VectorType(ir.DoubleType(), LANES), list(range(LANES)))


@primitive(DOUBLES)
def widen(e: Emitter) -> Any:
    """widen(vector): to float64."""
    return e.builder.fpext(e.values[0], ir.VectorType(ir.DoubleType(), LANES))


@primitive(FLOATS)
def narrow(e: Emitter) -> Any:
    """narrow(vector): to float32."""
    return e.builder.fptrunc(e.values[0], ir.VectorType(ir.FloatType(), LANES))


@primitive(_shared_type)
def fma(e: Emitter) -> Any:
    """fma(a, b, c): a·b + c, in one instruction where there is one."""
    return e.lanewise("fmuladd")


@primitive(_shared_type)
def sqrt(e: Emitter) -> Any:
    return e.lanewise("sqrt")


@primitive(lambda mask, *choices: _shared_type(*choices))
def where(e: Emitter) -> Any:
    """where(mask, a, b)."""
    kind = _shared_type(*e.types[1:])
    return e.builder.select(e.values[0], e.vector(1, kind), e.vector(2, kind))


@primitive(MASK)
def is_nan(e: Emitter) -> Any:
    return e.builder.fcmp_unordered("uno", e.values[0], e.values[0])


@primitive(MASK)
def all_finite(e: Emitter) -> Any:
    """all_finite(*vectors): the lanes that are finite in each of them."""
    mask = constant(ir.IntType(1), 1)
    for vector in e.values:
        size = e.call(f"llvm.fabs.{suffix(vector.type)}", vector.type, vector)
        finite = e.builder.fcmp_ordered("<", size, constant(vector.type.element, float("inf")))
        mask = e.builder.and_(mask, finite)
    return mask


@primitive(lambda vector, count: vector)
def first_lanes(e: Emitter) -> Any:
    """first_lanes(vector, count): zeros after that many lanes. The count is below `LANES`."""
    vector = e.values[0]
    return e.builder.select(e.first_lanes(e.scalar(1, types.int64)), vector, constant(vector.type.element, 0))


@primitive(lambda vector, number: vector.element)
def lane(e: Emitter) -> Any:
    """lane(vector, number)."""
    return e.builder.extract_element(e.values[0], e.scalar(1, types.int64))


def halves_of(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    numbers = ir.VectorType(ir.IntType(32), half)
    return [builder.shuffle_vector(vector, vector, numbers([*range(at, at + half)])) for at in (0, half)]


def _folded(e: Emitter, combine: Callable[[Any, Any], Any]) -> Any:
    vector = e.values[0]
    while vector.type.count > 1:
        vector = combine(*halves_of(e.builder, vector))
    return e.builder.extract_element(vector, ir.IntType(32)(0))


@primitive(lambda vector: vector.element)
def lane_sum(e: Emitter) -> Any:
    return _folded(e, e.builder.fadd)


@primitive(lambda vector: vector.element)
def lane_max(e: Emitter) -> Any:
    """The largest lane, or NaN if any is."""

    def larger(a: Any, b: Any) -> Any:
        keep = e.builder.or_(e.builder.fcmp_ordered(">", a, b), e.builder.fcmp_unordered("uno", a, a))
        return e.builder.select(keep, a, b)

    return _folded(e, larger)
