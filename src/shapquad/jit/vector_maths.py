"""Reductions, bit casts and the exponential for the float64 vectors of `vectors`."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shapquad.jit.compiling import inlined
from shapquad.jit.vectors import Vector, VectorType, call_llvm, fma, select, shuffle

# The layout of a float64.
MANTISSA_BITS = 52
EXPONENT_BIAS = 1023

_LN2 = math.log(2)
LEAST_DECAY = -(EXPONENT_BIAS + 1) * _LN2  # where e^-y overflows
# Adding this rounds to a whole number, and leaves that plus the bias in the lowest bits.
_ROUNDER = 1.5 * 2.0**MANTISSA_BITS + EXPONENT_BIAS
# (e^-r - 1 + r) / r^2 interpolated at ten Chebyshev points of |r| <= log(2) / 2, constant first.
_POLYNOMIAL = (
    0.5000000000000001,
    -0.16666666666666669,
    0.04166666666662413,
    -0.008333333333330062,
    0.0013888888917213717,
    -0.00019841269863053618,
    2.4801521295954376e-05,
    -2.7557268459997064e-06,
    2.7620088445409746e-07,
    -2.510038549551032e-08,
)


def _cast_to(dtype: Any) -> Any:
    def cast(typing: Any, vector: Any) -> Any:
        result = VectorType(dtype, vector.lanes)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(result))

        return result(vector), generate

    return intrinsic(cast)


def _halves(builder: Any, value: Any) -> list[Any]:
    half = value.type.count // 2
    return [shuffle(builder, value, value, list(range(at, at + half))) for at in (0, half)]


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Combines the halves of a vector until one lane is left: the same order on any processor."""

    def reduce(typing: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = args[0]
            while value.type.count > 1:
                value = combine(builder, *_halves(builder, value))
            return builder.extract_element(value, ir.IntType(32)(0))

        return vector.dtype(vector), generate

    return intrinsic(reduce)


to_bits = _cast_to(types.int64)
from_bits = _cast_to(types.float64)
lane_sum = _reduction(lambda builder, low, high: builder.fadd(low, high))
lane_max = _reduction(
    lambda builder, low, high: builder.select(builder.fcmp_ordered(">", low, high), low, high)
)


@intrinsic
def add_halves(typing: Any, vector: Any) -> Any:
    """The first half of the lanes plus the second half."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*_halves(builder, args[0]))

    return VectorType(vector.dtype, vector.lanes // 2)(vector), generate


@intrinsic
def absolute(typing: Any, vector: Any) -> Any:
    """The absolute value of each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "fabs", list(args))

    return vector(vector), generate


@inlined
def decay(y: Vector) -> tuple[Vector, Vector]:
    """e^-y and 1 - e^-y for y >= LEAST_DECAY, as accurate as y itself. NaN counts as infinity.

    With y = r - k log 2, e^-y = 2^k (1 - (1 - e^-r)). At the highest y, 2^k comes out as 0.
    """
    y = select(y < EXPONENT_BIAS * _LN2, y, EXPONENT_BIAS * _LN2)
    rounded = fma(y, -1 / _LN2, _ROUNDER)
    r = fma(rounded - _ROUNDER, _LN2, y)
    # Horner's scheme for the even and the odd powers: two short chains, which overlap.
    c, r2 = _POLYNOMIAL, r * r
    even = fma(fma(fma(fma(r2, c[8], c[6]), r2, c[4]), r2, c[2]), r2, c[0])
    odd = fma(fma(fma(fma(r2, c[9], c[7]), r2, c[5]), r2, c[3]), r2, c[1])
    loss = fma(fma(odd, r, even) * -1.0, r2, r)
    power = from_bits(to_bits(rounded) << MANTISSA_BITS)
    return fma(power * -1.0, loss, power), fma(power, loss, 1.0 - power)
