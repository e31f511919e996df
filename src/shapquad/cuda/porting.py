"""Compiles a formula of the CPU's loops from the same source, for one number a thread.

Only the primitives differ: where the CPU has a vector instruction, the device has a scalar one.
"""

import math
from types import FunctionType
from typing import Any

from numba import cuda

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
    if y <= LEAST_DECAY:  # where the CPU's overflows, which is just before `exp` does
        return math.inf, -math.inf
    y = math.inf if math.isnan(y) else y
    return math.exp(-y), -math.expm1(-y)


_PRIMITIVES = {"fma": fma, "select": _select, "absolute": abs, "decay": _decay}


def in_python(formula: Any) -> Any:
    source = formula.py_func
    return FunctionType(source.__code__, source.__globals__ | _PRIMITIVES)


def for_device(formula: Any) -> Any:
    return device_function(in_python(formula))
