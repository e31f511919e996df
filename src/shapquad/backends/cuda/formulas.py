"""The CPU's formulas, compiled from the same source for one number a thread.

Only the primitives differ: where the CPU has a vector instruction, the device has a scalar one.
"""

import math
from types import FunctionType
from typing import Any

from numba import cuda

from shapquad.backends.products import centres, factors
from shapquad.backends.trees import routing, soft_tree
from shapquad.backends.vector_maths import LEAST_DECAY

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


def _in_python(formula: Any) -> Any:
    source = formula.py_func
    return FunctionType(source.__code__, source.__globals__ | _PRIMITIVES)


def _for_device(formula: Any) -> Any:
    return device_function(_in_python(formula))


is_at_most = _for_device(routing.is_at_most)
with_missing = _for_device(routing.with_missing)
locate_code = _for_device(routing.locate_code)
is_listed = _for_device(routing.is_listed)

# These two do not depend on the row, so NumPy works them out on the host.
presence = _in_python(soft_tree.presence)
partner_factors = _in_python(soft_tree.partner_factors)
descend = _for_device(soft_tree.descend)
ascend = _for_device(soft_tree.ascend)

add_distance = _for_device(factors.add_distance)
scaled_factors = _for_device(factors.scaled_factors)
common_factor = _for_device(factors.common_factor)
expected_factor = _for_device(factors.expected_factor)
lowest_rung = _for_device(centres.lowest_rung)
