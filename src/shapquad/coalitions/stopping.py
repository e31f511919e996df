"""Pools rounds of samples until a row's standard errors are small enough."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats
from shapquad.core.scales import Solution

# A variance that rests on few draws, as with rare events, is itself uncertain and mostly too small.
# As in Student's t, it is raised by this over the effective number of draws (Satterthwaite).
_WIDENING = 1.5
ROUNDING = 1e-9  # a relative error below this means that all draws agreed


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
    """The mean of independent rounds, each weighted by its size, and the variance of that mean.

    Attributes:
        size: The rounds' sizes, added up.
    """

    def __init__(self, known: list[Floats]) -> None:
        """`known` is the part of the values that is not sampled."""
        self._known, self.size = known, 0
        self._totals = [np.zeros_like(each) for each in known]
        # The sums of the strata's variances, and of their squares.
        self._variances = [np.zeros((2, *each.shape)) for each in known]

    def add_twins(self, estimates: list[Floats], shares: Floats, size: int) -> Floats:
        """Add some strata to a round of this size. Each has a share, and two estimates in a row.

        The two are independent, so half their difference measures the error of their mean. Returns
        each stratum's sum of squared differences in the last array.
        """
        for total, variance, both in zip(self._totals, self._variances, estimates, strict=True):
            first, second, weights = both[0::2], both[1::2], shares * size / 2
            squares = (first - second) ** 2
            total += np.einsum("t,tso->so", weights, first + second)
            own = weights[:, None, None] ** 2 * squares
            variance += own.sum(axis=0), np.einsum("tso,tso->so", own, own)
        return squares.sum(axis=(1, 2))

    @property
    def values(self) -> list[Floats]:
        pairs = zip(self._known, self._totals, strict=True)
        return [known + total / self.size for known, total in pairs]

    @property
    def standard_errors(self) -> list[Floats]:
        return [
            np.sqrt(total + _WIDENING * squares / np.where(total > 0, total, 1.0)) / self.size
            for total, squares in self._variances
        ]

    @property
    def relative_error(self) -> float:
        """The largest standard error of any array, as a share of that array's largest value."""
        tiny = np.finfo(np.float64).tiny
        return max(
            float(
                errors.max(initial=0.0)
                / max(abs(values).max(initial=0.0), errors.max(initial=tiny))
            )
            for values, errors in zip(self.values, self.standard_errors, strict=True)
        )
