"""An additive fit that all background rows share, for when each has few draws of its own.

A player's *effect* is a function of its value in the background row, found by ridge regression.
With z for whether a player is present and s for the share who are, the fit is the sum over the
players of effect * (z - s). That is 0 at both ends, and changes sign with the complement. Under any
index, its values are the effects less their mean, and it has no interactions.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints, in_batches
from shapquad.coalitions.bent_pairs import BentPairs
from shapquad.core.threads import finish_step
from shapquad.mixing.calling import CalledPairGames
from shapquad.results.feature_data import FeatureData, read_column

MOST_SHARED_PLAYERS = 1000  # the fit takes time in their square
_UNITS_PER_PROFILE, _MOST_PROFILES, _MOST_PROFILES_PER_COLUMN = 8, 400, 6
_MOST_UNITS = 4096  # that the fit learns from, which is plenty for so many profiles
_NOISE = 0.05  # the ratio of noise to signal that the ridge penalty assumes


class SharedFit:
    """One fit for each fold, from the units of the other folds.

    An effect is a sum of *profiles*: a constant, and some functions of the player's columns.

    Args:
        others, folds: Each draw's background row and fold.
        present: (draws, units, slots).
        odd: (draws, units, outputs) half of each coalition's worth less its complement's.
    """

    def __init__(
        self, pairs: BentPairs, others: Ints, folds: Ints, present: Bools, odd: Floats
    ) -> None:
        from scipy.linalg import cho_factor, cho_solve

        read, n_units = pairs.request.read, odd[:, :, 0].size
        self._movers, self._matters = pairs.movers, pairs.games.matters[:, read]
        self._table, players = _profiles_of(
            pairs, min(_MOST_PROFILES, n_units // _UNITS_PER_PROFILE)
        )
        order = np.argsort(players, kind="stable")
        self._players, self._places = players[order], (order + 1 - len(read)).clip(0)
        step, n_columns = -(-n_units // max(_MOST_UNITS, 4 * len(players))), len(players)
        grams, products = np.zeros((folds.max() + 1, n_columns, n_columns)), []
        for fold, gram in enumerate(grams):
            is_own = np.broadcast_to((folds == fold)[:, None], present.shape[:2])
            draws, units = (each[::step] for each in np.nonzero(is_own))
            own, rows = present[draws, units], others[draws]
            shares = own.sum(axis=1, keepdims=True) / pairs.movers.counts[rows, None].clip(1)
            by_player = np.take_along_axis(own, pairs.movers.slots[rows][:, read], axis=1) - shares
            columns = self._profiles(rows, by_player)
            gram[:] = columns.T @ columns
            products.append(columns.T @ odd[draws, units])
            finish_step()
        whole, factors = grams.sum(axis=0), []
        for gram, product in zip(grams, products, strict=True):
            np.subtract(whole, gram, out=gram)
            gram.flat[:: n_columns + 1] += _NOISE * (gram.trace() or 1.0) * step / n_units
            factor = cho_factor(gram.T, overwrite_a=True, check_finite=False)
            factors.append(cho_solve(factor, sum(products) - product, check_finite=False))
            finish_step()
        self._factors = np.stack(factors, axis=1)

    def worths(self, others: Ints, present: Bools) -> Floats:
        """(draws, units, folds, outputs) every fold's fit, at the first coalition of each unit."""
        found = np.empty((*present.shape[:2], self._factors[0].size))
        for batch in self._batches(len(others), present[0].size):
            distinct, position = np.unique(others[batch], return_inverse=True)
            members = self._movers.members[distinct].clip(0, self._matters.shape[1] - 1)
            by_slot = self._effects(distinct)[np.arange(len(distinct))[:, None], members]
            found[batch] = present[batch] @ by_slot[position]
        return found.reshape(*present.shape[:2], *self._factors.shape[1:])

    def values(self, weights: Floats) -> Floats:
        """(players, outputs) for these (background rows, folds) weights."""
        others, total = np.flatnonzero(weights.any(axis=1)), np.zeros(1)
        for batch in self._batches(len(others), 0):
            effects = self._effects(others[batch])
            effects = effects.reshape(*effects.shape[:2], *self._factors.shape[1:])
            total = total + np.einsum("bf,bpfo->po", weights[others[batch]], effects)
        return total

    def _batches(self, count: int, width: int) -> list[Ints]:
        return in_batches(count, budgets.TASK_BYTES // (32 * max(width, self._factors.size)))

    def _profiles(self, others: Ints, by_player: Floats | float) -> Floats:
        """(n, profiles) for these background rows, times a number for each player who matters."""
        return (
            self._table[others][:, self._places]
            * (by_player * self._matters[others])[:, self._players]
        )

    def _effects(self, others: Ints) -> Floats:
        """(n, players, folds * outputs), less their mean over the players who matter."""
        terms = self._profiles(others, 1.0)[:, :, None] * self._factors.reshape(
            len(self._players), -1
        )
        firsts = np.searchsorted(self._players, np.arange(self._matters.shape[1]))
        effects = np.add.reduceat(terms, firsts, axis=1)
        means = effects.sum(axis=1, keepdims=True) / self._movers.counts[others, None, None].clip(1)
        return effects - means * self._matters[others, :, None]


def _profiles_of(pairs: BentPairs, at_most: int) -> tuple[NDArray[np.float32], Ints]:
    """A table of a constant and up to so many functions of the background's columns.

    Also the player of each profile: every player for the constant, and then the functions' own.
    """
    games, weights = pairs.games, pairs.request.evaluator.weights
    assert isinstance(games, CalledPairGames)
    hybrids, players = games.hybrids, games.players[pairs.request.read]
    columns = hybrids.varying_columns(players)
    at_most = min(at_most, budgets.KEPT_BYTES // (8 * len(weights)))  # two copies in float32
    count = min(_MOST_PROFILES_PER_COLUMN, at_most // max(1, len(columns)))
    columns = columns if count else columns[:0]
    functions = (_functions_of(read_column(hybrids.background, int(at)), count) for at in columns)
    parts = [(own - weights @ own).astype(np.float32) for own in functions]
    table = np.hstack([np.ones((len(weights), 1), np.float32), *parts])
    owners = np.repeat(hybrids.players[columns], [part.shape[1] for part in parts])
    return table, np.searchsorted(players, np.append(players, owners))


def _functions_of(column: FeatureData, count: int) -> Floats:
    """Indicators of the commonest values or, for many numbers, ramps between their quantiles."""
    levels, codes, sizes = np.unique(column.numbers, return_inverse=True, return_counts=True)
    if column.labels is not None or len(levels) <= count + 1:
        commonest = np.argsort(-sizes, kind="stable")[: min(count, len(levels) - 1)]
        return (codes[:, None] == commonest).astype(np.float64)
    ranks = (np.cumsum(sizes) - sizes / 2)[codes] / len(codes)  # missing values come last
    is_finite = np.isfinite(column.numbers)
    numbers = column.numbers.astype(np.float64)
    numbers[~is_finite] = np.median(numbers[is_finite]) if is_finite.any() else 0.0
    numbers /= max(abs(numbers).max(), np.finfo(np.float64).tiny)
    # The number itself serves smooth models, and the ramps serve steps and skewed columns.
    scaled = (numbers - numbers.mean()) / (2 * numbers.std() or 1.0)
    ramps = np.clip(ranks[:, None] * (count - 1) - np.arange(count - 1), 0.0, 1.0)
    return np.column_stack([scaled, ramps])
