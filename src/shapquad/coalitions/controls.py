"""Control variates: games with known values, so that only the difference needs sampling.

Where we read the model, the control is a multiple of its raw game. Any multiple leaves the estimate
unbiased, and a good one leaves little to sample. We take the bend's slope between the background
row's raw output and the explained row's. Where we call the model, see `fitting`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, in_batches
from shapquad.coalitions.bent_pairs import BentPairs, Request
from shapquad.coalitions.sampling import Sample
from shapquad.coalitions.strata import Line
from shapquad.core.bending import BentScale
from shapquad.core.game import Background, Solver, size_class
from shapquad.core.registry import build_game
from shapquad.core.subsets import subset_ranks
from shapquad.core.threads import in_steps, run_tasks
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed

# A large background's rows share this many slopes. Each has a game and tables of its own.
N_GROUPS = 12
# The shortest chord, in standard deviations of the background's raw output. On a boosted
# classifier, 1 to 1.6 needed the fewest samples, and 0.5 or 2.3 about a tenth more or worse.
_SHORTEST_CHORD = 1.3


class Control(NamedTuple):
    """The control variate of one row. Values are (n, subsets, outputs) for each order.

    Attributes:
        known: The part of the values that no sample changes.
        estimates: From a sample to the rest of the values, as each draw has it.
        is_flat: Whether it gives no sign that the game moves, beyond what the draws show.
    """

    known: list[Floats]
    estimates: Callable[[Sample], list[Floats]]
    is_flat: bool


# From a row's position, its request and its pairs with the whole background, if those are set up.
MakeControl = Callable[[int, Request, BentPairs | None], Control]


class Chords:
    """The bend's slopes from some raw outputs of the background, the `starts`, to a row's."""

    def __init__(self, scale: BentScale, starts: Floats) -> None:
        self._starts, outputs, weights = starts, scale.starts, scale.background.weights
        self._low, self._high = outputs.min(axis=0), outputs.max(axis=0)
        self._shortest = _SHORTEST_CHORD * np.sqrt(weights @ (outputs - weights @ outputs) ** 2)

    def slopes(self, request: Request, row: int) -> Floats:
        """(starts, outputs, k) for the row at this position.

        Hybrid rows wander beyond the two ends, so a chord has a shortest length. It stays
        among outputs that occur, where the bend is sure to be defined.
        """
        end = request.ends[row]
        middle = (self._starts + end) / 2
        half = np.maximum(abs(end - self._starts), self._shortest) / 2
        low = np.maximum(middle - half, np.minimum(self._low, end))
        high = np.minimum(middle + half, np.maximum(self._high, end))
        is_moved, rows = np.eye(len(end), dtype=bool), np.full(len(middle), row)
        below, above = (
            request.bend(np.where(is_moved, to[:, None], middle[:, None]), rows)
            for to in (low, high)
        )
        with np.errstate(all="ignore"):
            slopes = ((above - below) / (high - low)[:, :, None]).transpose(0, 2, 1)
        return np.ascontiguousarray(np.where(np.isfinite(slopes), slopes, 0.0))


def control_by_pair(chords: Chords, row: int, request: Request, pairs: BentPairs | None) -> Control:
    """Each background row has its own slopes. The games of the pairs must have exact values."""
    slopes, known = chords.slopes(request, 0), request.zeros(1)
    n_others, n_outputs, k = slopes.shape
    weighted = (slopes * request.evaluator.weights[:, None, None]).transpose(2, 0, 1)
    at_once = budgets.TASK_BYTES * n_outputs // (8 * k * max(1, request.n_values))
    for others in in_steps(in_batches(n_others, at_once)):
        games = (pairs if pairs and len(others) == n_others else request.pairs(others)).games
        for order, total in zip(request.orders, known, strict=True):
            raw = games.values(request.index, order, request.read).reshape(k * len(others), -1)
            total += raw.T @ weighted[:, others].reshape(len(raw), n_outputs)

    def estimates(sample: Sample) -> list[Floats]:
        return sample.credit(*sample.residuals(slopes, sample.others))

    return Control(known, estimates, not slopes.any())


class GroupControls:
    """Rows with similar raw outputs share their slopes, so the time is that of a few raw calls."""

    def __init__(self, scale: BentScale, is_background_sampled: bool) -> None:
        rows, weights = scale.background.rows, scale.background.weights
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
        self._solvers = RecentlyUsed[tuple[Index, int, int], list[Solver]](3)

    def __call__(self, request: Request) -> MakeControl:
        """The exact values are found for all rows together."""
        rows, gaps = np.arange(len(request.ends)), None
        slopes = np.stack(run_tasks(partial(self._chords.slopes, request), rows.tolist()))
        known = self._values(request, slopes)
        if self._base_values is not None and request.index.is_efficient and request.orders[0] == 1:
            outputs = request.bend(request.ends[:, None], rows)[:, 0]
            gaps = outputs - self._base_values(request.offset, request.y)

        def estimates(row: int, sample: Sample) -> list[Floats]:
            found = sample.credit(*sample.residuals(slopes[row], self._group_of[sample.others]))
            if gaps is not None:
                _make_add_up(found[0], known[0][row], gaps[row])
            return found

        return lambda row, *_: Control(
            [each[row, None] for each in known], partial(estimates, row), not slopes[row].any()
        )

    def _values(self, request: Request, slopes: Floats) -> list[Floats]:
        """The exact values for (n_rows, groups, outputs, k) slopes."""
        values, n_rows = request.zeros(len(slopes)), size_class(len(slopes))
        for order, out in in_steps(list(zip(request.orders, values, strict=True))):
            key, ranks = (request.index, order, n_rows), subset_ranks(len(request.read), order)
            solvers = self._solvers.get(key, partial(self._make_solvers, *key))
            for group, solver in enumerate(in_steps(solvers)):
                places = ranks[np.arange(order), np.searchsorted(request.read, solver.subsets)]
                own = slopes[:, group] * self._shares[group]
                out[:, places.sum(axis=1)] += np.einsum(
                    "nsk,nok->nso", solver.solve(request.rows), own
                )
        return values

    def _make_solvers(self, index: Index, order: int, n_rows: int) -> list[Solver]:
        return [game.solver(index, order, n_rows) for game in self._games]


def _make_add_up(draws: Floats, known: Floats, gap: Floats) -> None:
    """A draw adds up to its own background row's gap, and should to the mean `gap`.

    The difference has mean 0, so sharing it out by the size of the `known` values adds no bias.
    """
    sizes = abs(known).sum(axis=1, keepdims=True)
    shares = sizes / sizes.sum() if sizes.any() else np.full_like(sizes, 1 / len(sizes))
    draws += shares * (gap - known.sum(axis=0) - draws.sum(axis=1))[:, None]
