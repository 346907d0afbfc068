"""LLVM IR between float32 vectors and the 16 bits of bfloat16 or float16. Rounds to nearest, ties to even."""

from typing import Any

from llvmlite import ir

from normlab_kernels.cpu.simd import LANES, Emitter, constant

_SHORTS, _INTS = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.IntType(32), LANES)
_HALVES, _FLOATS = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(ir.FloatType(), LANES)

_DROPPED_BITS = 13  # of float32's mantissa, in float16
_BIAS_GAP = 112  # between their exponents


def decoded(e: Emitter, values: Any, dtype: str) -> Any:
    b = e.builder
    if dtype == "bfloat16":
        return b.bitcast(b.shl(b.zext(values, _INTS), _ints(16)), _FLOATS)
    if dtype != "float16":
        return values
    if _converts_float16(e):
        return b.fpext(b.bitcast(values, _HALVES), _FLOATS)
    bits = b.zext(values, _INTS)
    size, sign = b.and_(bits, _ints(0x7FFF)), b.shl(b.and_(bits, _ints(0x8000)), _ints(16))
    moved = b.shl(size, _ints(_DROPPED_BITS))
    finite = b.bitcast(b.fmul(b.bitcast(moved, _FLOATS), constant(_FLOATS.element, 2.0**_BIAS_GAP)), _INTS)
    result = b.select(b.icmp_unsigned("<", size, _ints(0x7C00)), finite, b.or_(moved, _ints(0x7F800000)))
    return b.bitcast(b.or_(result, sign), _FLOATS)


def encoded(e: Emitter, values: Any, dtype: str) -> Any:
    if dtype not in ("bfloat16", "float16"):
        return values
    b = e.builder
    if dtype == "float16" and _converts_float16(e):
        return b.bitcast(b.fptrunc(values, _HALVES), _SHORTS)
    bits = b.bitcast(values, _INTS)
    result = _shortened(b, bits, 16) if dtype == "bfloat16" else _float16_bits(b, bits)
    # Rounding could carry a NaN's payload into its sign. All ones is NaN in both types.
    return b.trunc(b.select(b.fcmp_unordered("uno", values, values), _ints(0x7FFF), result), _SHORTS)


def _converts_float16(e: Emitter) -> bool:
    # On x86 without F16C, as in some virtual machines, LLVM would call a missing function, and abort.
    triple, _, features = e.context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features


def _float16_bits(b: Any, bits: Any) -> Any:
    size, sign = b.and_(bits, _ints(0x7FFFFFFF)), b.and_(b.lshr(bits, _ints(16)), _ints(0x8000))
    normal = _shortened(b, b.sub(size, _ints(_BIAS_GAP << 23)), _DROPPED_BITS)
    # Beside 0.5, float32's last place is float16's smallest subnormal, so the addition does the rounding.
    beside_half = b.fadd(b.bitcast(size, _FLOATS), constant(_FLOATS.element, 0.5))
    subnormal = b.sub(b.bitcast(beside_half, _INTS), _ints(0x3F000000))
    finite = b.select(b.icmp_unsigned("<", size, _ints(0x38800000)), subnormal, normal)
    return b.or_(b.select(b.icmp_unsigned("<", size, _ints(0x47800000)), finite, _ints(0x7C00)), sign)


def _shortened(b: Any, bits: Any, dropped: int) -> Any:
    odd = b.and_(b.lshr(bits, _ints(dropped)), _ints(1))
    return b.lshr(b.add(b.add(bits, odd), _ints(2 ** (dropped - 1) - 1)), _ints(dropped))


def _ints(value: int) -> Any:
    return constant(_INTS.element, value)
