"""Control variates: games with known values, so that only the difference needs sampling.

Where we read the model, the control is a multiple of its raw game. Any multiple leaves the estimate
unbiased, and a good one leaves little to sample. We take the bend's slope between the background
row's raw output and the explained row's (`chords`). Where we call the model, see `fitting`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints
from shapquad.coalitions.bent_pairs import BentPairs, Request
from shapquad.coalitions.chords import Chords, Slopes
from shapquad.coalitions.sampling import Sample
from shapquad.coalitions.strata import Line
from shapquad.core.bending import BentScale
from shapquad.core.game import Background, Solver, size_class
from shapquad.core.pair_games import PairGames
from shapquad.core.registry import build_game
from shapquad.core.subsets import subset_ranks
from shapquad.core.threads import in_steps
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed

# A large background's rows share this many slopes. Each has a game and tables of its own.
N_GROUPS = 12
# Shallow trees have small tables, which sorting a large background compiles anyway. Planning for
# so many rows picks them, which spares a first call the walks, and makes later small calls faster.
_FEWEST_PLANNED_ROWS, _SHALLOW = 64, 6


class Control(NamedTuple):
    """The control variates of some rows. Values are (n, subsets, outputs) for each order.

    Attributes:
        known: The part of the values that no sample changes.
        estimates: From a sample to the rest of the values, as each draw has it.
        is_flat: Whether a row's gives no sign that its game moves, beyond what the draws show.
    """

    known: list[Floats]
    estimates: Callable[[Sample], list[Floats]]
    is_flat: Bools


# From some rows' positions, their request, and their pairs with the whole background if set up.
MakeControl = Callable[[Ints, Request, BentPairs | None], Control]


def control_by_pair(
    chords: Chords, rows: Ints, request: Request, pairs: BentPairs | None
) -> Control:
    """For strata within one background row, and games of pairs that have exact values.

    Each draw then gets the exact values of its own control, so it can have its own multiple of it.
    """
    assert pairs is not None
    slopes, bend = chords.slopes(request), request.evaluator.bend
    # A multiple for each output would break a head's relations between them, such as a sum of 1.
    refits = bend.head is None or bend.n_outputs == 1

    def values_of(games: PairGames, own: Ints) -> list[Floats]:
        raw = (games.values(request.index, order, request.read) for order in request.orders)
        return [np.ascontiguousarray(slopes(each, own).transpose(1, 2, 0)) for each in raw]

    # The values of all pairs are kept if they fit. They always do in a batch of several rows.
    n_pairs, kept = len(pairs.rows), None
    if 16 * n_pairs * request.n_values <= budgets.TASK_BYTES:
        kept = values_of(pairs.games, np.arange(n_pairs))

    def estimates(sample: Sample) -> list[Floats]:
        residuals = sample.residuals(slopes, sample.draws, refits)
        if kept is None:
            values = values_of(request.pairs(sample.others).games, sample.draws)
        else:
            values = [each[sample.draws] for each in kept]
        for each in values:
            each *= residuals.multiples[:, None]
        sample.credit(residuals.lanes, residuals.rises, values)
        if bend.normalising is not None and request.y is None:
            _make_shares_cancel(values, residuals.multiples * slopes.own[sample.draws])
        return values

    return Control(request.zeros(len(rows)), estimates, slopes.are_flat(len(rows)))


class GroupControls:
    """Rows with similar raw outputs share their slopes, so the time is that of a few raw calls.

    Args:
        stretches: Those of the background's rows, if a round visits only a sample of them.
    """

    def __init__(self, scale: BentScale, stretches: Floats | None = None) -> None:
        rows, weights = scale.background.rows, scale.background.weights
        self._stretches, is_background_sampled = stretches, stretches is not None
        order = Line.by_outputs(scale.starts, weights).order
        groups = np.array_split(order, min(N_GROUPS, len(order)))
        self._shares, self._games = [weights[group].sum() for group in groups], []
        self._group_of = np.empty(len(order), np.intp)
        for number, (group, share) in enumerate(zip(groups, self._shares, strict=True)):
            own = Background(rows[group], weights[group] / share)
            self._games.append(build_game(scale.form, replace(scale.spec, background=own)))
            self._group_of[group] = number
        self._chords = Chords(scale, np.array([game.base_value for game in self._games]))
        self._base_values = scale.base_values if is_background_sampled else None
        is_shallow = (scale.game.longest_product or np.inf) <= _SHALLOW
        self._fewest_rows = _FEWEST_PLANNED_ROWS if is_background_sampled and is_shallow else 1
        self._solvers = RecentlyUsed[tuple[Index, int, int], list[Solver]](3)

    def __call__(self, request: Request) -> MakeControl:
        """The exact values are found for all rows together."""
        rows, gaps, slopes = np.arange(len(request.ends)), None, self._chords.slopes(request)
        chords = np.arange(len(slopes.own)).reshape(len(rows), -1)
        known, is_flat = self._values(request, slopes, chords), slopes.are_flat(len(rows))
        if self._base_values is not None and request.index.is_efficient and request.orders[0] == 1:
            outputs = request.bend(request.ends[:, None], rows)[:, 0]
            gaps = outputs - self._base_values(request.offset, request.y)

        def estimates(rows: Ints, sample: Sample) -> list[Floats]:
            own = chords[rows[sample.rows], self._group_of[sample.others]]
            lanes, rises, _ = sample.residuals(slopes, own)
            found = sample.credit(lanes, rises, request.zeros(len(own)))
            if self._stretches is not None:
                stretches = self._stretches[sample.others]
                rises /= stretches
                for each in found:
                    each /= stretches[:, None, None]
            if gaps is not None:  # a sampled background takes one row at a time
                _make_add_up(found[0], rises.T, known[0][rows[0]], gaps[rows[0]])
            return found

        return lambda rows, *_: Control(
            [each[rows] for each in known], partial(estimates, rows), is_flat[rows]
        )

    def _values(self, request: Request, slopes: Slopes, chords: Ints) -> list[Floats]:
        """The exact values, with these (n_rows, groups) chords."""
        values = request.zeros(len(chords))
        n_rows = size_class(max(len(chords), self._fewest_rows))
        for order, out in in_steps(list(zip(request.orders, values, strict=True))):
            key, ranks = (request.index, order, n_rows), subset_ranks(len(request.read), order)
            solvers = self._solvers.get(key, partial(self._make_solvers, *key))
            for group, solver in enumerate(in_steps(solvers)):
                places = ranks[np.arange(order), np.searchsorted(request.read, solver.subsets)]
                own = slopes(solver.solve(request.rows).transpose(2, 0, 1), chords[:, group])
                out[:, places.sum(axis=1)] += self._shares[group] * own.transpose(1, 2, 0)
        return values

    def _make_solvers(self, index: Index, order: int, n_rows: int) -> list[Solver]:
        return [game.solver(index, order, n_rows) for game in self._games]


def _make_shares_cancel(values: list[Floats], slopes: Floats) -> None:
    """The classes' true values sum to 0, but a draw's do so only in the mean, if it was refitted.

    So taking that sum away adds no bias. It goes by the (draws, classes) slopes, which keeps the
    errors of a rare class small.
    """
    parts = abs(slopes) / abs(slopes).sum(axis=1, keepdims=True).clip(np.finfo(np.float64).tiny)
    for each in values:
        each -= (each @ np.ones((parts.shape[1], 1))) * parts[:, None]


def _make_add_up(draws: Floats, sums: Floats, known: Floats, gap: Floats) -> None:
    """A draw adds up to `sums` for its own background row, and should to the mean `gap`.

    The difference has mean 0, so sharing it out by the size of the `known` values adds no bias.
    """
    sizes = abs(known).sum(axis=1, keepdims=True)
    shares = sizes / sizes.sum() if sizes.any() else np.full_like(sizes, 1 / len(sizes))
    draws += shares * (gap - known.sum(axis=0) - sums)[:, None]
