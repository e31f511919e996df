"""From the units' worths to values and standard errors, with a fitted control variate.

Any additive game has known values, so only what it leaves over needs sampling. We fit one for each
background row by ridge regression: a player's term is a common part, plus a function of the
player's value in that row, plus a part of that row's own. Each draw is compared with the fit that
leaves it out, so the fit cannot hide its own error, and the draws' spread is an honest measure.

All of this is linear in the worths, so it is worked out once for all rows and outputs.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.coalitions.design import Design
from shapquad.core.threads import in_steps

# Ratios of noise to signal, for a background row's own part and for the shared parts. They run from
# an exactly additive game to one in which a fit hardly helps. Each row takes what suits it best.
_PENALTIES = ((1e-7, 1e-8), (0.02, 0.002), (0.2, 0.02), (2.0, 0.05), (50.0, 0.01), (50.0, 1.0))
# Student's t raises a 95% interval's variance by about 2.5 / its degrees of freedom. The terms are
# long-tailed, so they are counted as having half as many.
_WIDENING = 5.0
MOST_FITTED_PLAYERS = 1000  # the fit's cost grows with their square
ARRAYS_PER_COLUMN = 4 * len(_PENALTIES) + 6  # of one float for each unit and column of the fit


@dataclass(frozen=True, eq=False)
class Profiles:
    """Functions of the players' values in the background rows, with mean 0.

    Attributes:
        values: (background rows, functions).
        players: Whose value each function reads.
    """

    values: Floats
    players: Ints


@dataclass(frozen=True, eq=False)
class _Block:
    """The donors that have equally many units, and the SVD of each one's columns."""

    units: Ints
    weights: Floats
    left: Floats
    singular: Floats
    right: Floats


class Fit:
    """Estimates values from the worths of a design's units, in games that are 0 at both ends."""

    def __init__(self, design: Design, weights: Floats, profiles: Profiles) -> None:
        n_units, d = design.present.shape
        outside, inside = design.factors(1)
        self._n_listed = design.n_listed
        self._coefficients = np.where(design.present, inside[:, None], outside[:, None])
        # These weights make the best fit's terms the values themselves. Scaled so that every unit
        # tells about as much about every player as one observation.
        own, targets = _columns(design)
        importance = inside - outside
        self._roots = np.sqrt(importance / (importance @ own[:, :d] ** 2).mean() * n_units)[:, None]
        own *= self._roots
        shared = np.hstack([own, own[:, profiles.players] * profiles.values[design.donors]])
        blocks = _blocks(design.donors, weights, own) if 1 < len(weights) <= n_units / 2 else []
        scores = self._coefficients / self._roots
        self._ridges = []
        for penalties in in_steps(_PENALTIES):
            own_penalty, shared_penalty = (d * penalty for penalty in penalties)
            drawn = scores[design.n_listed :]
            self._ridges.append(_Ridge(blocks, shared, targets, drawn, own_penalty, shared_penalty))

    def __call__(self, worths: Floats) -> tuple[Floats, Floats]:
        """Values and their variances, (players, outputs), from (units, outputs)."""
        known = self._coefficients[: self._n_listed].T @ worths[: self._n_listed]
        candidates = [ridge.estimate(worths * self._roots) for ridge in self._ridges]
        # One choice for all outputs keeps their linear relations, such as shares that sum to 1.
        tiny = np.finfo(np.float64).tiny
        total, variance = min(candidates, key=lambda c: np.log(c[1].sum(axis=0) + tiny).sum())
        return known + total, variance


def _total_and_variance(coefficients: Floats, worths: Floats) -> tuple[Floats, Floats]:
    """The sum over independent draws of coefficient times worth, and its variance."""
    n, total = len(worths), coefficients.T @ worths
    squares = (coefficients**2).T @ worths**2
    return total, np.maximum(squares - total**2 / n, 0.0) * n / (n - 1)


def _columns(design: Design) -> tuple[Floats, Floats]:
    """Simple games at each unit, and (games, players) their values over the sizes that are drawn.

    Game j is z_j - s / d, where z_j says if j is present. Without pairs, in which it would cancel,
    the bump s (d - s) / d^2 follows.
    """
    d = design.present.shape[1]
    part = np.arange(d + 1) / d
    bump, sizes = part * (1 - part), design.present.sum(axis=1)
    inside, outside = design.totals[1][::-1] * design.is_drawn
    columns = design.present - part[sizes, None]
    targets = (inside - outside) @ bump * d / (d - 1) * (np.eye(d) - 1 / d)
    if design.is_paired:
        return columns, targets
    bump_value = (inside * part + outside * (1 - part)) @ bump
    height = np.sqrt(d)  # gives the bump as much room under the penalty as all the others together
    return (
        np.column_stack([columns, height * bump[sizes]]),
        np.vstack([targets, np.full(d, height * bump_value)]),
    )


def _blocks(donors: Ints, weights: Floats, columns: Floats) -> list[_Block]:
    order, counts = np.argsort(donors, kind="stable"), np.bincount(donors, minlength=len(weights))
    starts, blocks = np.cumsum(counts) - counts, []
    for count in np.unique(counts[counts > 0]):
        alike = np.flatnonzero(counts == count)
        units = order[starts[alike, None] + np.arange(count)]
        left, singular, right = np.linalg.svd(columns[units], full_matrices=False)
        blocks.append(_Block(units, weights[alike, None, None], left, singular[:, None], right))
    return blocks


class _Ridge:
    """The regression at one pair of penalties, with the donors' own parts eliminated first.

    If M y is what the own parts leave of y, and X holds the shared columns, the residuals are
    R y with R = M - M X (X' M X + penalty)^-1 X' M. Unit i's, if left out, is (R y)[i] / R[i, i].

    `scores` are the coefficients of the draws, which are the last units.
    """

    def __init__(
        self,
        blocks: list[_Block],
        shared: Floats,
        targets: Floats,
        scores: Floats,
        own_penalty: float,
        shared_penalty: float,
    ) -> None:
        self._blocks, self._own_penalty = blocks, own_penalty
        own_influence, diagonal = np.zeros((len(shared), targets.shape[1])), np.ones(len(shared))
        for block in blocks:
            gains = block.singular / (block.singular**2 + own_penalty)
            own_influence[block.units] = (
                (block.left * gains * block.weights) @ block.right @ targets
            )
            diagonal[block.units] -= (block.left**2 * gains * block.singular).sum(axis=2)
        left_over = self._without_own_parts(shared)
        gram = shared.T @ left_over
        # Rounding can push an eigenvalue that is 0 below it.
        eigenvalues, vectors = np.linalg.eigh(gram)
        whitening = vectors / np.sqrt(np.maximum(eigenvalues, 0.0) + shared_penalty)
        self._basis = left_over @ whitening
        shared_targets = -shared.T @ own_influence
        shared_targets[: len(targets)] += targets  # the profiles have mean 0, so they add nothing
        self._influence: Floats = own_influence + self._basis @ (whitening.T @ shared_targets)
        diagonal -= (self._basis**2).sum(axis=1)
        self._diagonal = np.maximum(diagonal, np.finfo(np.float64).eps)[:, None]

        # Leaving a draw out moves the fit's values by its influence times its residual.
        self._drawn = drawn = slice(len(shared) - len(scores), None)
        self._pulls = scores - self._influence[drawn] / len(scores)
        # What a unit's noise does to the estimate: through the fit, and through all residuals.
        spread = np.zeros_like(self._influence)
        spread[drawn] = self._pulls / self._diagonal[drawn]
        self._gains = ((self._influence + self._residuals(spread)) ** 2 * self._diagonal)[drawn]
        # A player's variance rests on the few draws that weigh most for it, so it has far fewer
        # degrees of freedom than the residuals: Satterthwaite's (sum g)^2 / sum(g^2 / R[i, i]).
        shares = self._gains / (self._gains.sum(axis=0) + np.finfo(np.float64).tiny)
        freedom = 1 / np.clip((shares**2 / self._diagonal[drawn]).sum(axis=0), 1 / len(scores), 1)
        self._widening = 1 + _WIDENING / freedom[:, None]

    def estimate(self, y: Floats) -> tuple[Floats, Floats]:
        """The values over the drawn sizes, and their variances.

        The spread of the draws' terms misses that their residuals move together where the fit is
        close. The sandwich (HC2) formula misses what the penalty leaves unfitted. The larger of the
        two is taken.
        """
        left_out = (self._residuals(y) / self._diagonal)[self._drawn]
        total, variance = _total_and_variance(self._pulls, left_out)
        variance = np.maximum(variance, self._gains.T @ left_out**2)
        return self._influence.T @ y + total, self._widening * variance

    def _residuals(self, y: Floats) -> Floats:
        return self._without_own_parts(y) - self._basis @ (self._basis.T @ y)

    def _without_own_parts(self, y: Floats) -> Floats:
        left_over = y.copy()
        for block in self._blocks:
            shrunk = block.left * (block.singular**2 / (block.singular**2 + self._own_penalty))
            left_over[block.units] -= shrunk @ (block.left.mT @ y[block.units])
        return left_over
