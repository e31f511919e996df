"""Compiles a formula of the CPU's loops from the same source, with one number for each thread.

Only the primitives differ: where the CPU has a vector instruction, the device has a scalar one.
"""

import math
from typing import Any

from numba import cuda

from shapquad.jit.compiling import with_primitives
from shapquad.jit.vector_maths import LEAST_DECAY

device_function = cuda.jit(device=True)


@device_function
def fma(factor: float, other_factor: float, addend: float) -> float:
    return factor * other_factor + addend  # the compiler fuses these


@device_function
def _select(condition: bool, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


@device_function
def _decay(y: float) -> tuple[float, float]:
    """e^-y and 1 - e^-y. NaN counts as infinity."""
    if y <= LEAST_DECAY:  # the CPU's `decay` overflows here, just before `exp` would
        return math.inf, -math.inf
    y = math.inf if math.isnan(y) else y
    return math.exp(-y), -math.expm1(-y)


def for_device(formula: Any) -> Any:
    """An `inlined` formula as a device function."""
    source = with_primitives(formula, fma=fma, select=_select, absolute=abs, decay=_decay)
    return device_function(source)
