"""A control variate that is fitted to the sampled worths, for games that are costly to evaluate.

Each background row's game is fitted by clauses (`clause_search`). Where rows have too few draws for
that alone, an additive fit that they all share comes first (`shared_fit`).

The strata are dealt into *folds*. A fold is compared with a fit that was made without it, so the
estimate has no bias however the fit errs, and the twins' differences still measure its error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, starts_of
from shapquad.coalitions.bent_pairs import BentPairs, Request
from shapquad.coalitions.clause_search import Worths, fit_clauses
from shapquad.coalitions.controls import Control, MakeControl
from shapquad.coalitions.crediting import Movers
from shapquad.coalitions.sampling import NOT_FINITE, Sample
from shapquad.coalitions.shared_fit import (
    MOST_SHARED_PLAYERS,
    Profiles,
    SharedFit,
    functions_of_players,
)
from shapquad.coalitions.strata import N_FOLDS
from shapquad.core.clauses import ClausePairGames
from shapquad.core.pair_games import HALF, LANES
from shapquad.core.threads import finish_step, n_threads

_FEW_UNITS = 500  # up to which twice the folds pay, as they leave each fit more of the sample
_SELF_SUFFICIENT = 6  # units for each player, from which a background row needs no shared fit
# A search for p clauses in b blocks takes about (60 + 0.4 b) p^2 ns. It may take as long as a fast
# model's calls do, and longer for a small background, where each clause removes much of the error.
_NANOSECONDS_PER_SQUARE, _NANOSECONDS_PER_BLOCK = 60, 0.4
_NANOSECONDS_PER_UNIT, _NANOSECONDS_FOR_ONE_ROW = 1300, 6e7
_MOST_CLAUSES = 640  # whose Cholesky factor is still near the cache
_N_ENDS = 2  # copies of the full and the empty coalition, which hold a fit near 0 there
_NEGLIGIBLE = 1e-8  # the share of the variance below which a direction of the outputs is rounding
_SIDES = np.array([1.0, -1.0])[:, None, None]  # of an odd fit, at a coalition and its complement


def fitted_controls(stretches: Floats, request: Request) -> MakeControl:
    """Keeps the latest profiles. Most rounds want the same ones, as do most rows of `estimate`."""
    functions = partial(functions_of_players, request.evaluator.weights)
    return partial(_fitted_control, stretches, lru_cache(n_threads())(functions))


def _fitted_control(
    stretches: Floats,
    functions: Callable[..., Any],
    rows: Ints,
    request: Request,
    pairs: BentPairs | None,
) -> Control:
    """For one row. Only the line between the ends is known, which the players share equally."""
    assert pairs is not None
    known = request.zeros(1)
    if request.orders[0] == 1:
        ends = request.bend(np.vstack([request.ends, pairs.starts])[None], pairs.rows[:1])[0]
        shares = request.evaluator.weights / pairs.movers.counts.clip(1)
        known[0] += pairs.games.matters[:, request.read].T * shares @ (ends[0] - ends[1:])
    estimates = partial(_estimates, stretches, Profiles(pairs, functions))
    return Control(known, estimates, np.ones(1, bool))


def _estimates(stretches: Floats, profiles: Profiles, sample: Sample) -> list[Floats]:
    """A background row's game is divided by its stretch, and weighed by its length on the line."""
    n_draws = len(sample.draws)
    n_folds = N_FOLDS * (1 + (n_draws * sample.size <= _FEW_UNITS))
    folds, (strata, others, shares) = np.arange(n_draws) // 2 % n_folds, sample.strata.pieces()
    weights = np.zeros((len(sample.pairs.starts), n_folds))  # of each background row in each fold
    np.add.at(weights, (others, strata % n_folds), shares / shares.sum())
    worths = sample.by_unit(sample.residuals().lanes / stretches[sample.others, None])
    if not np.isfinite(size := abs(worths).max() or 1.0):
        raise ValueError(NOT_FINITE)
    worths /= size  # so that squares stay finite
    left, known = _take_fits(sample, profiles, worths, folds, weights)
    values = [np.repeat(size * each, n_draws, axis=0) for each in known]
    return sample.credit(sample.by_lane(size * left), np.zeros((left.shape[3], n_draws)), values)


def _most_clauses(n_units: int, n_others: int, n_folds: int) -> float:
    """For each of so many background rows, which have so many units together."""
    time = _NANOSECONDS_PER_UNIT * n_units + _NANOSECONDS_FOR_ONE_ROW / math.sqrt(n_others)
    per_square = _NANOSECONDS_PER_SQUARE * n_others + _NANOSECONDS_PER_BLOCK * n_units / HALF
    return min(math.sqrt(time / (n_folds * per_square)), _MOST_CLAUSES)


def _take_fits(
    sample: Sample, profiles: Profiles, worths: Floats, folds: Ints, weights: Floats
) -> tuple[Floats, list[Floats]]:
    """What the fits leave of the (draws, 2, units, outputs) worths, and the fits' own values."""
    pairs, request, present = sample.pairs, sample.pairs.request, sample.coalitions()
    counts, others, n_folds = pairs.movers.counts, np.flatnonzero(weights.any(1)), weights.shape[1]
    n_units, values = len(folds) * sample.size, request.zeros(1)
    most = _most_clauses(n_units, len(others), n_folds)
    is_narrow = counts <= 2 * most  # single players need no search, so twice as many are as quick
    is_enough = len(others) == 1 or n_units >= _SELF_SUFFICIENT * counts[others].sum()
    shared = np.zeros((len(folds), 1, n_folds, 1))
    if len(request.read) <= MOST_SHARED_PLAYERS and not (is_enough and is_narrow[others].all()):
        fit = SharedFit(profiles, sample.draws, folds, present, (worths[:, 0] - worths[:, 1]) / 2)
        shared = fit.worths(sample.draws, present).reshape(len(folds), sample.size, n_folds, -1)
        values[0] += fit.values(weights) if request.orders[0] == 1 else 0.0
    left = worths - _SIDES * shared[np.arange(len(folds)), None, :, folds]

    own_units = _N_ENDS + sample.size * np.bincount(sample.draws, minlength=len(counts))
    draws = np.flatnonzero((is_narrow & (counts > 1) & (counts <= own_units))[sample.draws])
    if not len(draws := draws[np.argsort(sample.draws[draws], kind="stable")]):
        return left, values
    packed = _Packed(pairs.movers, sample.draws[draws], folds[draws], present[draws])
    everyone = np.arange(len(request.read))
    for fold in range(n_folds):
        is_held = folds[draws] == fold
        learned = worths[draws] - _SIDES * shared[draws, None, :, fold]
        learned[is_held] = 0.0
        for direction, share in _directions(learned.reshape(-1, learned.shape[3])):
            given = packed.without(fold, learned @ direction), weights[packed.others, fold]
            clauses, fitted = fit_clauses(*given, int(most * math.sqrt(share)))
            left[draws[is_held]] -= fitted[packed.lanes[is_held], None] * direction
            game = ClausePairGames(clauses, np.array([0, len(clauses)]), everyone[None] >= 0, 1)
            for order, total in zip(request.orders, values, strict=True):
                total += game.values(request.index, order, everyone)[0, :, :, None] * direction
            finish_step()
    return left, values


class _Packed:
    """The units of each background row in full blocks, after the copies of its ends.

    Attributes:
        others: The distinct background rows, by which the draws must be sorted.
        lanes: (draws, 2, units) where each coalition lies.
    """

    def __init__(self, movers: Movers, others: Ints, folds: Ints, present: Bools) -> None:
        self.others, firsts, pair, n_draws = np.unique(others, True, True, True)
        size = present.shape[1]
        starts = starts_of(-(-(size * n_draws + _N_ENDS) // HALF))
        places = HALF * starts[pair] + _N_ENDS + (np.arange(len(others)) - firsts[pair]) * size
        block, lane = np.divmod(places[:, None] + np.arange(size), HALF)
        self.lanes = (LANES * block + lane)[:, None] + np.array([[0], [HALF]])
        coalitions = np.ones((starts[-1], HALF, present.shape[2]), bool)
        self._folds = np.full((starts[-1], HALF), -1)
        coalitions[block, lane], self._folds[block, lane] = present, folds[:, None]
        self._folds[starts[:-1], :_N_ENDS] = 2 * N_FOLDS  # a fold that is never held out
        bits = _as_bits(coalitions.transpose(2, 0, 1))
        players = movers.counts[self.others], movers.members[self.others]
        self._layout = starts, *players, bits | ~bits << HALF

    def without(self, fold: int, worths: Floats) -> Worths:
        known = _as_bits((self._folds >= 0) & (self._folds != fold))
        by_lane = np.zeros(2 * self._folds.size)
        by_lane[self.lanes] = worths
        return Worths(*self._layout, known | known << HALF, by_lane)


def _as_bits(lanes: Bools) -> Ints:
    """A word for each run of `HALF` truth values along the last axis."""
    packed = np.packbits(np.ascontiguousarray(lanes), axis=-1, bitorder="little")
    return packed.view("<u4")[..., 0].astype(np.int64)


def _directions(worths: Floats) -> list[tuple[Floats, float]]:
    """The principal directions of (n, outputs) worths, and each one's share of the effort.

    Fitting along those keeps the outputs' linear relations, such as shares that sum to 1.
    """
    variances, directions = np.linalg.eigh(worths.T @ worths)
    kept = np.flatnonzero(variances > _NEGLIGIBLE * variances[-1])
    return [(directions[:, at], variances[at] / variances[kept].sum()) for at in kept]
