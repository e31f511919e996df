"""An additive fit that all background rows share, for when each has few draws of its own.

A player's *effect* is a sum of *profiles*, which are functions of its value in the background row.
Their factors come from ridge regression.

With z for whether a player is present and s for the share who are, the fit is the sum over the
players of effect * (z - s). That is 0 at both ends, and changes sign with the complement. Under any
index, its values are the effects less their mean, and it has no interactions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints, in_batches
from shapquad.coalitions.bent_pairs import BentPairs
from shapquad.core.threads import in_steps
from shapquad.data.hybrids import Hybrids
from shapquad.mixing.calling import CalledPairGames
from shapquad.results.feature_data import FeatureData, read_column

Singles: TypeAlias = NDArray[np.float32]
MOST_SHARED_PLAYERS = 1000  # the fit takes time in their square
_UNITS_PER_PROFILE, _MOST_PROFILES, _MOST_PROFILES_PER_PLAYER = 8, 400, 6
_MOST_UNITS = 4096  # that the fit learns from, which is plenty for so many profiles
_NOISE = 0.05  # the ratio of noise to signal that the ridge penalty assumes


class Profiles:
    """The profiles of one row's pairs, from `functions_of_players` with its weights given."""

    def __init__(self, pairs: BentPairs, functions: Callable[..., Singles]) -> None:
        self.pairs, self._functions = pairs, functions

    def for_units(self, n_units: int) -> Singles:
        """(background rows, players, profiles), as many as a fit can learn from so many units.

        They are 0 where a player does not matter.
        """
        games, read = self.pairs.games, self.pairs.request.read
        assert isinstance(games, CalledPairGames)
        in_memory = budgets.KEPT_BYTES // (8 * len(self.pairs.starts))
        in_all = min(_MOST_PROFILES, n_units // _UNITS_PER_PROFILE, in_memory)
        count = min(_MOST_PROFILES_PER_PLAYER, in_all // len(read))
        players = tuple(games.players[read].tolist())
        return self._functions(games.hybrids, players, count) * games.matters[:, read, None]


class SharedFit:
    """One fit for each fold, from the units of the other folds.

    Args:
        profiles: Those of the pairs, for any number of units.
        others, folds: Each draw's background row and fold.
        present: (draws, units, slots).
        odd: (draws, units, outputs) half of each coalition's worth less its complement's.
    """

    def __init__(
        self, profiles: Profiles, others: Ints, folds: Ints, present: Bools, odd: Floats
    ) -> None:
        from scipy.linalg import cho_factor, cho_solve

        pairs, n_units = profiles.pairs, odd[:, :, 0].size
        self._movers, self._profiles = pairs.movers, profiles.for_units(n_units)
        slots, width = pairs.movers.slots[:, pairs.request.read], self._profiles[0].size
        step = -(-n_units // max(_MOST_UNITS, 4 * width))
        grams, products, factors = np.zeros((folds.max() + 1, width, width)), [], []
        for fold, gram in enumerate(in_steps(list(grams))):
            is_own = np.broadcast_to((folds == fold)[:, None], present.shape[:2])
            draws, units = (each[::step] for each in np.nonzero(is_own))
            own, rows = present[draws, units], others[draws]
            shares = own.sum(axis=1, keepdims=True) / pairs.movers.counts[rows, None].clip(1)
            centred = np.take_along_axis(own, slots[rows], axis=1) - shares.astype(np.float32)
            columns = (self._profiles[rows] * centred[:, :, None]).reshape(-1, width)
            gram[:] = columns.T @ columns  # the penalty far exceeds float32's rounding
            products.append(columns.T @ odd[draws, units])
        whole = grams.sum(axis=0)
        for gram, product in zip(in_steps(list(grams)), products, strict=True):
            np.subtract(whole, gram, out=gram)
            gram.flat[:: width + 1] += _NOISE * (gram.trace() or 1.0) * step / n_units
            factors.append(cho_solve(cho_factor(gram.T, overwrite_a=True), sum(products) - product))
        self._factors = np.hstack(factors).reshape(*self._profiles.shape[1:], -1)

    def worths(self, others: Ints, present: Bools) -> Floats:
        """(draws, units, folds * outputs) every fold's fit, at the first coalition of each unit."""
        found = np.empty((*present.shape[:2], self._factors.shape[2]))
        for batch in self._batches(len(others), present[0].size):
            distinct, position = np.unique(others[batch], return_inverse=True)
            members = self._movers.members[distinct].clip(0, len(self._factors) - 1)
            by_slot = np.take_along_axis(self._effects(distinct), members[:, :, None], axis=1)
            found[batch] = present[batch] @ by_slot[position]
        return found

    def values(self, weights: Floats) -> Floats:
        """(players, outputs) for these (background rows, folds) weights."""
        others, total = np.flatnonzero(weights.any(axis=1)), np.zeros(1)
        for batch in self._batches(len(others), 0):
            shape = len(batch), len(self._factors), weights.shape[1], -1
            effects = self._effects(others[batch]).reshape(shape)
            total = total + np.einsum("bf,bpfo->po", weights[others[batch]], effects)
        return total

    def _batches(self, count: int, width: int) -> list[Ints]:
        return in_batches(count, budgets.TASK_BYTES // (32 * max(width, self._factors.size)))

    def _effects(self, others: Ints) -> Floats:
        """(n, players, folds * outputs), less their mean over the players who matter."""
        profiles = self._profiles[others]
        effects = (profiles.swapaxes(0, 1) @ self._factors).swapaxes(0, 1)
        means = effects.sum(axis=1, keepdims=True) / self._movers.counts[others, None, None].clip(1)
        return effects - means * profiles[:, :, :1]


def functions_of_players(
    weights: Floats, hybrids: Hybrids, players: tuple[Any, ...], count: int
) -> Singles:
    """(background rows, players, 1 + count): a 1, and then functions of the player's columns."""
    profiles = np.zeros((len(weights), len(players), 1 + count), np.float32)
    for position, player in enumerate(players if count else []):
        columns = hybrids.varying_columns(player)[:count].tolist()
        cells = [read_column(hybrids.background, column) for column in columns]
        if parts := [_functions_of(own, count // len(cells)) for own in cells]:
            functions = np.hstack(parts)
            profiles[:, position, 1 : 1 + functions.shape[1]] = functions - weights @ functions
    profiles[:, :, 0] = 1.0
    return profiles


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
