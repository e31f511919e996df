"""Pools rounds of samples until a row's standard errors are small enough."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.core.scales import Solution
from shapquad.jit.compiling import compiled

# A variance that rests on few draws, as with rare events, is itself uncertain and mostly too small.
# As in Student's t, it is raised by this over the effective number of draws (Satterthwaite).
_WIDENING = 1.5
ROUNDING = 1e-9  # a relative error below this means that all draws agreed
_TINY = float(np.finfo(np.float64).tiny)


def joined(parts: list[tuple[Ints, Solution]]) -> Solution:
    """One solution from those of the rows at these positions."""
    if len(parts) == 1:
        return parts[0][1]
    solutions, order = [each for _, each in parts], np.argsort(np.hstack([r for r, _ in parts]))

    def join(lists: list[list[Floats]]) -> list[Floats]:
        return [np.concatenate(arrays)[order] for arrays in zip(*lists, strict=True)]

    values = join([each.values for each in solutions])
    if all(each.standard_errors is None for each in solutions):
        bound = max(each.error_bound or 0.0 for each in solutions)
        return Solution(values, bound, method="enumeration")
    errors = join([s.standard_errors or [*map(np.zeros_like, s.values)] for s in solutions])
    return Solution(
        values, None, errors, max(each.relative_error for each in solutions), "sampling"
    )


class Pool:
    """For each of some rows, the weighted mean of independent rounds, and that mean's variance.

    Attributes:
        weights: Those of each row's rounds, to which the caller adds a round when it is complete.
    """

    def __init__(self, known: list[Floats]) -> None:
        """`known` is the part of the values that is not sampled."""
        self._known, (self.weights, self._units) = known, np.zeros((2, len(known[0])))
        # The sums of the strata's estimates, of their variances, and of the squares of those.
        # Fourth powers soon leave the range of floats, so all count in the first estimates' size.
        self._sums = [np.zeros((3, len(each), each[0].size)) for each in known]

    def add_twins(
        self, rows: Ints, estimates: list[Floats], shares: Floats, weight: float
    ) -> Floats:
        """Add some strata to these rows' round of this weight. Each has a share, and two estimates.

        Half their difference measures the error of their mean. That takes them to be uncorrelated,
        which twins that fit each other's multiples nearly are. Returns each stratum's sum of
        squared differences.
        """
        twins = [
            np.ascontiguousarray(each).reshape(len(rows), len(shares), 2, -1) for each in estimates
        ]
        squares, units = np.zeros(len(shares)), self._units[rows]
        if not units.all():
            largest = np.max([abs(each).max(axis=(1, 2, 3), initial=0.0) for each in twins], axis=0)
            self._units[rows] = units = np.where(units == 0, largest, units)
        for sums, own in zip(self._sums, twins, strict=True):
            _add_twins(own, rows, 1 / np.maximum(units, _TINY), weight / 2 * shares, sums, squares)
        return squares

    def solution(self, rows: Ints) -> tuple[Solution, Floats]:
        """Also each row's largest standard error in any array, over that array's largest value."""
        factors = (np.maximum(self._units[rows], _TINY) / self.weights[rows])[:, None]
        values, errors, relative = [], [], np.zeros(len(rows))
        for known, sums in zip(self._known, self._sums, strict=True):
            (total, variance, squares), shape = sums[:, rows], (len(rows), *known.shape[1:])
            widening = _WIDENING * squares / np.where(variance > 0, variance, 1.0)
            values.append(known[rows] + (total * factors).reshape(shape))
            errors.append((np.sqrt(variance + widening) * factors).reshape(shape))
            value, error = (
                abs(each[-1]).reshape(len(rows), -1).max(axis=1, initial=0.0)
                for each in (values, errors)
            )
            relative = np.maximum(relative, error / np.maximum(value, error.clip(_TINY)))
        return Solution(values, None, errors, float(relative.max()), "sampling"), relative


@compiled
def _add_twins(
    twins: Floats, rows: Ints, scales: Floats, halves: Floats, sums: Floats, squares: Floats
) -> None:
    """`halves` has the weight of each of a stratum's twins."""
    for own in range(len(rows)):
        row, scale = np.uint64(rows[own]), scales[own]
        for stratum in range(len(halves)):
            half, total = halves[stratum], 0.0
            for at in range(twins.shape[3]):
                first, second = (
                    scale * twins[own, stratum, 0, at],
                    scale * twins[own, stratum, 1, at],
                )
                square = (first - second) * (first - second)
                variance, total = half * half * square, total + square
                sums[0, row, at] += half * (first + second)
                sums[1, row, at] += variance
                sums[2, row, at] += variance * variance
            squares[stratum] += total
