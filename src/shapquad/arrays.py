"""Names for the array types that every layer passes around, and runs within flat arrays."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
FloatType: TypeAlias = type[np.float32] | type[np.float64]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
# A number in a compiled loop. Unsigned positions spare Numba its check for negative ones.
Whole: TypeAlias = int | np.integer[Any]

# Encoded rows, (n_rows, n_columns): a float32 or float64 NumPy array of any order or, for product
# models only, a SciPy CSR array. SciPy has no type stubs, hence Any.
Matrix: TypeAlias = Any


def fits_float32(size: float) -> bool:
    """Whether numbers of up to this size neither overflow nor lose digits by underflow."""
    limits = np.finfo(np.float32)
    return size == 0 or float(limits.tiny) < size < float(limits.max)


def in_batches(count: int, at_most: int) -> list[Ints]:
    """The numbers below `count`, in as few near-equal batches as possible."""
    return np.array_split(np.arange(count), max(1, -(-count // max(1, at_most))))


def starts_of(sizes: Ints) -> NDArray[np.int64]:
    """Where each of these runs starts when they are laid end to end, and where the last ends."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


def runs_within(costs: Ints | Floats, budget: float) -> Iterator[slice]:
    """Consecutive runs of items that each cost at most `budget`, or are a single item."""
    ends = np.concatenate([[0], np.cumsum(costs)])
    start = 0
    while start < len(costs):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + budget, "right")) - 1)
        yield slice(start, stop)
        start = stop
