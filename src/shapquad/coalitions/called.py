"""The values of one row of a game whose every coalition is a call of the user's code.

Calls are costly, so none is spent twice, and a control variate is fitted to the worths themselves.
A budget of calls is spent in one of two ways:

- If it gives each background row, a *donor*, several draws for each of its players, each donor's
  game is solved by itself. It is enumerated if its share allows, and else gets screened terms.
- Otherwise each draw picks a donor too, and all donors share one additive fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.coalitions.crediting import Movers
from shapquad.coalitions.design import Design, plan
from shapquad.coalitions.enumerating import enumerate_pairs
from shapquad.coalitions.fit import ARRAYS_PER_COLUMN, MOST_FITTED_PLAYERS, Fit
from shapquad.coalitions.profiles import profiles_of
from shapquad.coalitions.screening import Effort, effort_for, screened_control
from shapquad.core.pair_games import Cube
from shapquad.core.subsets import all_subsets, subset_ranks
from shapquad.core.threads import in_steps, set_up
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed, cached_property
from shapquad.memory import require_memory
from shapquad.mixing.calling import CalledPairGames

_CALLS_PER_PLAYER = 12  # from which screened terms pay
# With many donors it takes more to outdo what they have in common, but fewer if each has mostly
# players of its own.
_CALLS_PER_SHARED_PLAYER = 30
_CALLS_PER_UNSHARED_PLAYER = 5
_FEWEST_CALLS = 32  # for a donor by itself, however light it is
# Profiles of the background take one call in so many, and no more columns than fit quickly.
_CALLS_PER_PROFILE = 16
_MOST_PROFILES = 400
# As in Student's t, a variance is raised by this over the effective number of draws.
_WIDENING = 7.0
# Each fold's draws shape the other folds' fits, so the folds' errors move together a little.
_SHARED_BY_FOLDS = 1.15
_TINY = np.finfo(np.float64).tiny
N_REPLICAS = 32  # enough to tell roughly how the errors of different subsets move together


class Estimate(NamedTuple):
    """One order's values and their variances, (subsets, outputs).

    Attributes:
        replicas: (N_REPLICAS, subsets, outputs) errors such as the sample might have made, from
            its residuals with random signs. They are 0 for the first order.
        tails: The variance over the effective number of draws that it rests on (Satterthwaite).
    """

    values: Floats
    variances: Floats
    replicas: Floats
    tails: Floats


@dataclass(frozen=True, eq=False)
class CalledGames:
    """The games v(S) = bend(raw output of the hybrid row) of some rows against all donors.

    Attributes:
        read: The players that get values, ascending.
        bend: From (n, m, k) raw outputs to (n, m, outputs).
    """

    pairs: CalledPairGames
    read: Ints
    bend: Callable[[Floats], Floats]

    @cached_property
    def counts(self) -> Ints:
        """How many players matter in each pair."""
        return self.pairs.matters.sum(axis=1)

    @cached_property
    def costs(self) -> Floats:
        """The calls that it takes to enumerate each pair."""
        return np.maximum(2.0 ** np.minimum(self.counts, 900) - 2, 0.0)  # 2^900 is finite

    @cached_property
    def empty(self) -> Floats:
        return self.bend(self.pairs.starts[None])[0]

    @cached_property
    def full(self) -> Floats:
        return self.bend(self.pairs.ends[None])[0]


class CalledSampler:
    """What the rows of one call share. Safe to use from several threads."""

    def __init__(
        self, index: Index, orders: tuple[int, ...], weights: Floats, seed: int | None
    ) -> None:
        self._index, self._orders, self._weights = index, orders, weights
        self._entropy = np.random.SeedSequence(seed).entropy
        self._shared = RecentlyUsed[tuple[bytes, int, int], tuple[Design, Fit | None]](1)

    def solve(self, row: CalledGames, n_calls: int, round_: int = 0) -> list[Estimate]:
        """An unbiased estimate for each order. Those of different rounds are independent."""
        n_outputs, n_calls = row.empty.shape[1], int(min(n_calls, row.costs.sum()))
        shapes = [(math.comb(len(row.read), order), n_outputs) for order in self._orders]
        found = [Estimate(*map(np.zeros, (s, s, (N_REPLICAS, *s), s))) for s in shapes]
        rng, calls = self._generator(round_, 0), self.calls_by_donor(row, n_calls)
        _require_room(n_calls, row.pairs.matters.shape[1], 0, n_outputs)
        if calls is None:
            players = np.flatnonzero(row.pairs.matters.any(axis=0))
            key = row.pairs.players[players].tobytes(), n_calls, round_
            design, fit = self._shared.get(key, partial(self._share, row, players, *key[1:]))
            parts = [(design, players, np.arange(len(self._weights)), self._weights, fit)]
        else:
            parts, exact = [], np.flatnonzero(calls >= row.costs)
            with set_up():
                for total, values in zip(found, self.enumerate(row, exact), strict=True):
                    total.values[:] = np.einsum("b,bso->so", self._weights[exact], values)
            for donor in np.flatnonzero(calls < row.costs)[:, None]:
                players, count = np.flatnonzero(row.pairs.matters[donor[0]]), int(calls[donor[0]])
                wanted = self._index, self._orders, len(players), np.ones(1), count
                design = plan(*wanted, rng, count >= _CALLS_PER_PLAYER * len(players))
                parts.append((design, players, donor, self._weights[donor], None))
        sides = _evaluate(row, [part[:3] for part in parts])
        with set_up():
            for own, (design, players, donors, weights, fit) in zip(
                sides, in_steps(parts), strict=True
            ):
                rise = weights @ (row.full[donors] - row.empty[donors])
                positions, share = np.searchsorted(row.read, players), weights.sum()
                is_screened = len(design.donors) >= _CALLS_PER_PLAYER * len(players) // 2
                effort = effort_for(len(design.donors), len(parts), is_screened)
                for order, total in zip(self._orders, found, strict=True):
                    if order > len(players):
                        continue
                    part = self._estimate(design, share * own, order, fit, effort, rng)
                    ranks = subset_ranks(len(row.read), order)
                    subsets = positions[all_subsets(len(players), order)]
                    places = ranks[np.arange(order), subsets].sum(axis=1)
                    # The line between the ends gives each player an equal share, under any index.
                    total.values[places] += part.values + (order == 1) * rise / len(players)
                    total.variances[places] += part.variances
                    total.replicas[:, places] += part.replicas
                    portion = part.variances / (total.variances[places] + _TINY)
                    total.tails[places] += portion * (part.tails - total.tails[places])
        return [each._replace(variances=each.variances + _WIDENING * each.tails) for each in found]

    def enumerate(self, games: CalledGames, pairs: Ints) -> list[Floats]:
        """The exact values of these pairs, (pairs, subsets, outputs) for each order."""

        def worths(cube: Cube) -> Floats:
            own = pairs[cube.pairs]
            gains = games.pairs.in_cube(cube._replace(pairs=own, slots=slots))
            bent = games.bend(gains.transpose(1, 2, 0) + games.pairs.starts[own, None])
            return np.ascontiguousarray(bent.transpose(2, 0, 1))

        movers = Movers.of(games.pairs.matters[pairs], games.read)
        slots = np.zeros(games.pairs.matters.shape, np.int32)
        slots[pairs] = movers.slots
        widths = games.pairs.starts.shape[1], games.empty.shape[1]
        return enumerate_pairs(worths, movers, self._index, self._orders, len(games.read), *widths)

    def calls_by_donor(self, row: CalledGames, n_calls: int) -> Floats | None:
        """Each donor's calls if it is solved by itself, or None if there are too few for that."""
        if row.costs.sum() <= n_calls:
            return row.costs
        # Those that cost least for their weight are enumerated, while that is within their share.
        order = np.argsort(row.costs / self._weights.clip(1e-30), kind="stable")
        costs, weights = row.costs[order], self._weights[order]
        room, weight_left = n_calls - (np.cumsum(costs) - costs), np.cumsum(weights[::-1])[::-1]
        fits = costs <= room * weights / weight_left
        rest = order[min(int(np.cumprod(fits).sum()), len(order) - 1) :]
        left, counts = n_calls - costs[: -len(rest)].sum(), row.counts[rest]
        is_shared = 2 * counts.mean() > row.pairs.matters.any(axis=0).sum()
        per_player = min(_CALLS_PER_PLAYER * math.sqrt(len(rest)), _CALLS_PER_SHARED_PLAYER)
        per_player = per_player if is_shared else _CALLS_PER_UNSHARED_PLAYER
        floors = np.maximum(_FEWEST_CALLS, 3 * counts)
        if left < max(per_player * counts.sum(), floors.sum()):
            return None
        calls, shares = row.costs.copy(), self._weights[rest] / self._weights[rest].sum()
        calls[rest] = floors + np.floor((left - floors.sum()) * shares)
        return calls

    def _generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=key))

    def _share(
        self, row: CalledGames, players: Ints, n_calls: int, round_: int
    ) -> tuple[Design, Fit | None]:
        """A sample over all donors and its fit, for every row in which these players matter."""
        d, rng = len(players), self._generator(round_, 1)
        is_fitted = 1 in self._orders and d <= MOST_FITTED_PLAYERS
        n_profiles = min(_MOST_PROFILES, n_calls // _CALLS_PER_PROFILE) * is_fitted
        hybrids, own = row.pairs.hybrids, row.pairs.players[players]
        profiles = profiles_of(hybrids, own, self._weights, n_profiles)
        _require_room(n_calls, d, (d + len(profiles.players)) * is_fitted, row.empty.shape[1])
        design = plan(self._index, self._orders, d, self._weights, n_calls, rng)
        is_fitted &= design.n_listed < len(design.donors)
        with set_up():
            return design, Fit(design, self._weights, profiles) if is_fitted else None

    def _estimate(
        self,
        design: Design,
        sides: Floats,
        order: int,
        fit: Fit | None,
        effort: Effort,
        rng: np.random.Generator,
    ) -> Estimate:
        """From the (sides, units, outputs) worths of a game that is 0 at both ends."""
        worths = (sides[0] + (-1) ** order * sides[1]) / 2 if design.is_paired else sides[0]
        if order == 1 and fit is not None:
            return Estimate(*fit(worths), np.zeros(1), np.zeros(1))  # it widens by itself
        (n_units, d), known = design.present.shape, np.zeros(1)
        n_drawn = n_units - design.n_listed
        if n_drawn and d <= MOST_FITTED_PLAYERS:
            known, worths = screened_control(design, worths, self._index, order, effort)
        values = known + design.credit(worths, order)
        size = abs(worths).max(axis=0) + _TINY  # keeps the powers finite
        drawn = worths / size * (np.arange(n_units) >= design.n_listed)[:, None]
        total, squares, fourths = (design.credit(drawn, order, power) for power in (1, 2, 4))
        variances = np.maximum(squares - total**2 / max(1, n_drawn), 0.0)
        tails = fourths / np.where(squares > 0, squares, 1.0)
        replicas: Floats = np.zeros(1)
        if order > 1:
            flipped = rng.choice([-1.0, 1.0], (n_units, N_REPLICAS, 1)) * (drawn * size)[:, None]
            replicas = design.credit(flipped.reshape(n_units, -1), order)
            replicas = replicas.reshape(len(values), N_REPLICAS, -1).transpose(1, 0, 2)
        return Estimate(values, _SHARED_BY_FOLDS * variances * size**2, replicas, tails * size**2)


def _evaluate(row: CalledGames, parts: list[tuple[Design, Ints, Ints]]) -> list[Floats]:
    """(sides, units, outputs) for each design, with its players and donors, in one run of calls.

    A worth is taken less the straight line from the empty to the full coalition.
    """
    if not parts:
        return []
    pairs, coalitions, lines = [], [], []
    for design, players, donors in parts:
        for side in (design.present, ~design.present)[: 1 + design.is_paired]:
            present = np.zeros((len(side), row.pairs.matters.shape[1]), bool)
            present[:, players] = side
            pairs.append(donors[design.donors])
            coalitions.append(present)
            lines.append(side.mean(axis=1, keepdims=True))
    own, line = np.concatenate(pairs), np.concatenate(lines)
    worths = row.bend(row.pairs.outputs(own, np.concatenate(coalitions))[None])[0]
    worths = worths - row.empty[own] - line * (row.full - row.empty)[own]
    if not np.isfinite(worths).all():
        raise ValueError(NOT_FINITE)
    shapes = [(1 + design.is_paired, len(design.donors)) for design, _, _ in parts]
    pieces = np.split(worths, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return [piece.reshape(*shape, -1) for piece, shape in zip(pieces, shapes, strict=True)]


NOT_FINITE = (
    "The model's output is NaN or infinite on some mixture of these rows with the "
    "background, so its values are undefined. Look for extreme values in both."
)


def _require_room(n_calls: int, n_players: int, n_columns: int, n_outputs: int) -> None:
    """A unit is two calls, and takes 8 bytes in each array of a fit with so many columns."""
    require_memory(
        4 * n_calls * (n_players + ARRAYS_PER_COLUMN * n_columns + 16 * n_outputs),
        f"A sample of {n_calls:,} coalitions of {n_players:,} players",
        "Lower n_calls, and average the results of several seeds",
    )
