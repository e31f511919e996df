"""Reductions, bit casts and the exponential for the float64 vectors of `vectors`."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shapquad.backends.compiling import inlined
from shapquad.backends.vectors import Vector, VectorType, call_llvm, fma, select

# The layout of a float64.
MANTISSA_BITS = 52
EXPONENT_BIAS = 1023

_LN2 = math.log(2)
# log 2 in two parts. The first ends in 21 zero bits, so its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10
# Adding this rounds to a whole number, and leaves that plus the bias in the lowest bits.
_ROUNDER = 1.5 * 2.0**MANTISSA_BITS + EXPONENT_BIAS
# Taylor's coefficients of (e^r - 1 - r) / r^2. Twelve reach 1e-17 for |r| <= log(2) / 2.
_TAYLOR = tuple(1 / math.factorial(power) for power in range(2, 14))


def _cast_to(dtype: Any) -> Any:
    def cast(typing: Any, vector: Any) -> Any:
        result = VectorType(dtype, vector.lanes)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(result))

        return result(vector), generate

    return intrinsic(cast)


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Combines the halves of a vector until one lane is left: the same order on any processor."""

    def reduce(typing: Any, vector: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = args[0]
            while (half := value.type.count // 2) > 0:
                picks = ir.VectorType(ir.IntType(32), half)
                low, high = (
                    builder.shuffle_vector(value, value, picks(list(range(first, first + half))))
                    for first in (0, half)
                )
                value = combine(builder, low, high)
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
def absolute(typing: Any, vector: Any) -> Any:
    """The absolute value of each lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "fabs", list(args))

    return vector(vector), generate


@inlined
def exponential(x: Vector) -> tuple[Vector, Vector]:
    """e^x and e^x - 1, each to about one rounding error. NaN and x below -709 give e^x = 0.

    With x = k log 2 + r, e^x = 2^k (1 + (e^r - 1)).
    """
    x = select(x > -EXPONENT_BIAS * _LN2, x, -EXPONENT_BIAS * _LN2)
    x = select(x < (EXPONENT_BIAS + 1) * _LN2, x, (EXPONENT_BIAS + 1) * _LN2)
    rounded = fma(x, 1 / _LN2, _ROUNDER)
    k = rounded - _ROUNDER
    r = fma(k, -_LN2_LOW, fma(k, -_LN2_HIGH, x))
    # Estrin's scheme: its chains are short, so the processor overlaps them.
    c, r2 = _TAYLOR, r * r
    low = fma(fma(r, c[3], c[2]), r2, fma(r, c[1], c[0]))
    middle = fma(fma(r, c[7], c[6]), r2, fma(r, c[5], c[4]))
    high = fma(fma(r, c[11], c[10]), r2, fma(r, c[9], c[8]))
    r4 = r2 * r2
    growth = fma(fma(fma(high, r4, middle), r4, low), r2, r)
    power = from_bits(to_bits(rounded) << MANTISSA_BITS)
    return fma(power, growth, power), fma(power, growth, power - 1.0)
