"""Random numbers that depend on a row's own values, and not on the rows beside it."""

from __future__ import annotations

import hashlib

import numpy as np

from shapquad.arrays import Ints, Matrix
from shapquad.data.convert import as_dense
from shapquad.data.hybrids import spelled
from shapquad.jit.compiling import in_numpy, inlined
from shapquad.models.mixed import InputRows

# The step and the multipliers of the SplitMix64 generator.
_STEP, _FIRST_MIX, _SECOND_MIX = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


@inlined
def random_bits(counter: np.uint64) -> np.uint64:
    """64 bits that are a hash of the counter."""
    bits = counter * _STEP
    bits = (bits ^ bits >> np.uint64(30)) * _FIRST_MIX
    bits = (bits ^ bits >> np.uint64(27)) * _SECOND_MIX
    return bits ^ bits >> np.uint64(31)


class Streams:
    """One for each row, seeded by its values. Only equal rows have errors in common."""

    def __init__(self, rows: Matrix, *seeds: int) -> None:
        if isinstance(rows, InputRows):  # the user's code may round differently in another batch
            cells = [spelled(rows.table.rows(np.array([row]))) for row in range(rows.shape[0])]
        else:
            numbers = as_dense(rows).astype(np.float64) + 0.0  # which turns -0 into 0
            numbers[np.isnan(numbers)] = np.nan  # of which there are many bit patterns
            cells = [row.tobytes() for row in numbers]
        seed = repr([*map(int, seeds)]).encode()
        digests = b"".join(hashlib.sha256(seed + row).digest()[:8] for row in cells)
        self._counters = np.frombuffer(digests, "<u8").astype(np.uint64)

    def take(self, rows: Ints, count: int) -> Ints:
        """(rows, count) the next random bits of the rows at these positions."""
        counters = self._counters[rows, None] + np.arange(count, dtype=np.uint64)
        self._counters[rows] += np.uint64(count)
        return in_numpy(random_bits)(counters)
