"""Pools rounds of samples until a row's standard errors are small enough."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats
from shapquad.core.scales import Solution
from shapquad.jit.compiling import compiled

# A variance that rests on few draws, as with rare events, is itself uncertain and mostly too small.
# As in Student's t, it is raised by this over the effective number of draws (Satterthwaite).
_WIDENING = 1.5
ROUNDING = 1e-9  # a relative error below this means that all draws agreed
_TINY = float(np.finfo(np.float64).tiny)


def solution_of(rows: list[tuple[list[Floats], list[Floats], float | None]]) -> Solution:
    """From each row's values, their standard errors and, if it was sampled, its relative error."""
    values, errors = (
        [np.stack(each) for each in zip(*part, strict=True)]
        for part in ([row[0] for row in rows], [row[1] for row in rows])
    )
    sampled = [error for _, _, error in rows if error is not None]
    if not sampled:
        return Solution(values, 0.0, method="enumeration")
    return Solution(values, None, errors, max(sampled), "sampling")


class Pool:
    """The mean of independent rounds, weighted, and the variance of that mean.

    Attributes:
        weight: That of all rounds, to which the caller adds each when it is complete.
    """

    def __init__(self, known: list[Floats]) -> None:
        """`known` is the part of the values that is not sampled."""
        self._known, self.weight, self._unit = known, 0.0, 0.0
        # The sums of the strata's estimates, of their variances, and of the squares of those.
        # Fourth powers soon leave the range of floats, so all count in the first estimates' size.
        self._sums = [np.zeros((3, *each.shape)) for each in known]

    def add_twins(self, estimates: list[Floats], shares: Floats, weight: float) -> Floats:
        """Add some strata to a round of this weight. Each has a share, and two estimates in a row.

        The two are independent, so half their difference measures the error of their mean. Returns
        each stratum's sum of squared differences.
        """
        squares = np.zeros(len(shares))
        self._unit = self._unit or max(float(abs(each).max(initial=0.0)) for each in estimates)
        per_unit = 1 / max(self._unit, _TINY)
        for sums, both in zip(self._sums, estimates, strict=True):
            by_twin = np.ascontiguousarray(both).reshape(len(shares), 2, -1)
            _add_twins(by_twin, per_unit, weight / 2 * shares, sums.reshape(3, -1), squares)
        return squares

    @property
    def _factor(self) -> float:
        """From a sum to its mean, in the values' own unit."""
        return max(self._unit, _TINY) / self.weight

    @property
    def values(self) -> list[Floats]:
        pairs = zip(self._known, self._sums, strict=True)
        return [known + sums[0] * self._factor for known, sums in pairs]

    @property
    def standard_errors(self) -> list[Floats]:
        return [
            np.sqrt(total + _WIDENING * squares / np.where(total > 0, total, 1.0)) * self._factor
            for _, total, squares in self._sums
        ]

    @property
    def relative_error(self) -> float:
        """The largest standard error of any array, as a share of that array's largest value."""
        return max(
            float(
                errors.max(initial=0.0)
                / max(abs(values).max(initial=0.0), errors.max(initial=_TINY))
            )
            for values, errors in zip(self.values, self.standard_errors, strict=True)
        )


@compiled
def _add_twins(twins: Floats, scale: float, halves: Floats, sums: Floats, squares: Floats) -> None:
    """`halves` has the weight of each of a stratum's twins."""
    for stratum in range(len(twins)):
        half, total = halves[stratum], 0.0
        for at in range(twins.shape[2]):
            first, second = scale * twins[stratum, 0, at], scale * twins[stratum, 1, at]
            square = (first - second) * (first - second)
            variance, total = half * half * square, total + square
            sums[0, at] += half * (first + second)
            sums[1, at] += variance
            sums[2, at] += variance * variance
        squares[stratum] += total
