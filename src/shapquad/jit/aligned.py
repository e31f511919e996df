"""Arrays that are aligned for vector loads and stores."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shapquad.arrays import Floats

_CACHE_LINE = 64


def aligned_empty(*shape: int, dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """An array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape)
    buffer = np.empty(size + _CACHE_LINE, dtype)
    start = -buffer.__array_interface__["data"][0] % _CACHE_LINE // buffer.itemsize
    return buffer[start : start + size].reshape(shape)


def aligned_zeros(*shape: int) -> Floats:
    """Writes its zeros, because adding to an untouched page faults twice and stalls threads."""
    array = aligned_empty(*shape)
    array.fill(0.0)
    return array
