"""Logarithms and powers of float64 vectors, good to about 1e-11. Also float32's sigmoid.

LLVM's own functions call libm once for each lane.
"""

import math
from typing import Any

from llvmlite import ir

from normlab_kernels.cpu.compiler import inlined
from normlab_kernels.cpu.simd import (
    DOUBLES,
    FLOATS,
    LANES,
    Emitter,
    Vector,
    constant,
    doubles,
    fma,
    primitive,
    where,
)

_I64 = ir.IntType(64)
_MANTISSA_BITS, _BIAS = 52, 1023
_LN2, _SQRT2 = math.log(2), math.sqrt(2)
_ROUNDER = 1.5 * 2.0**_MANTISSA_BITS  # adding it leaves no bits for a fraction

# Highest power first: the series of log₂((1 + t)/(1 − t))/t in t², and that of 2ᵗ.
_LOG_SERIES = tuple(2 / (_LN2 * n) for n in range(13, 0, -2))
_EXP_SERIES = tuple(_LN2**n / math.factorial(n) for n in range(9, -1, -1))
_SHORT_EXP_SERIES = _EXP_SERIES[-7:]  # enough for float32
# The same for float32. It also leaves the exponent's bias in the last bits.
_SHORT_ROUNDER = 1.5 * 2.0**23 + 127


@primitive(DOUBLES)
def _exponent(e: Emitter) -> Any:
    """⌊log₂ x⌋ of a positive x."""
    bits = e.builder.lshr(e.builder.bitcast(e.values[0], ir.VectorType(_I64, LANES)), constant(_I64, 52))
    return e.builder.sitofp(e.builder.sub(bits, constant(_I64, _BIAS)), e.values[0].type)


@primitive(DOUBLES)
def _two_to_the(e: Emitter) -> Any:
    """2ⁿ for a whole n."""
    biased = e.builder.add(e.builder.fptosi(e.values[0], ir.VectorType(_I64, LANES)), constant(_I64, _BIAS))
    return e.builder.bitcast(e.builder.shl(biased, constant(_I64, _MANTISSA_BITS)), e.values[0].type)


@inlined
def log2(x: Vector) -> Vector:
    """Of a positive x. NaN stays NaN."""
    whole = _exponent(where(x < 1e300, x, 1) * _SQRT2)
    mantissa = x * _two_to_the(0 - whole)
    t = (mantissa - 1) / (mantissa + 1)
    series = doubles(0)
    for coefficient in _LOG_SERIES:
        series = fma(series, t * t, coefficient)
    return fma(series, t, whole)


@inlined
def exp2(x: Vector) -> Vector:
    """Saturates at 2^±1000. NaN stays NaN."""
    x = where(x > 1000, 1000, where(x < -1000, -1000, x))
    whole = where(x == x, (x + _ROUNDER) - _ROUNDER, 0)
    series = doubles(0)
    for coefficient in _EXP_SERIES:
        series = fma(series, x - whole, coefficient)
    return series * _two_to_the(whole)


@inlined
def power(x: Vector, exponent: float) -> Vector:
    """Of an x that is not negative. It is 0 where x is, whatever the exponent."""
    if exponent == 1:
        return x
    return where(x == 0, 0, doubles(1) if exponent == 0 else exp2(log2(x) * exponent))


@primitive(FLOATS)
def _last_bits_as_exponent(e: Emitter) -> Any:
    bits = e.builder.bitcast(e.values[0], ir.VectorType(ir.IntType(32), LANES))
    return e.builder.bitcast(e.builder.shl(bits, constant(ir.IntType(32), 23)), e.values[0].type)


@inlined
def sigmoid(z: Vector) -> Vector:
    """Of float32. It stops at 2⁻¹⁰⁰, before subnormal numbers slow it down, and hides NaN."""
    x = z * (-1 / _LN2)
    x = where(x < 100, x, 100)
    x = where(x > -100, x, -100)
    rounded = x + _SHORT_ROUNDER
    t, (a, b, c, d, e, f, g) = x - (rounded - _SHORT_ROUNDER), _SHORT_EXP_SERIES
    series = fma(fma(fma(fma(fma(fma(t, a, b), t, c), t, d), t, e), t, f), t, g)
    return 1 / fma(series, _last_bits_as_exponent(rounded), 1)
