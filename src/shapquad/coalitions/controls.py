"""Control variates: games with known values, so that only the difference needs sampling.

Where we read the model, the control is a multiple of its raw game. Any multiple leaves the estimate
unbiased, and a good one leaves little to sample. We take the bend's slope between the background
row's raw output and the explained row's. Where we call the model, see `fitting`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.coalitions.bent_pairs import Request
from shapquad.coalitions.sampling import Sample
from shapquad.core.bending import BentScale
from shapquad.core.game import Background, Game, Solver, size_class
from shapquad.core.registry import build_game
from shapquad.core.subsets import subset_ranks
from shapquad.core.threads import in_steps, run_tasks
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed

# A large background's rows share this many slopes. Each has a game and tables of its own.
_N_GROUPS = 12
# The shortest chord, in standard deviations of the background's raw output. On a boosted
# classifier, 1 to 1.6 needed the fewest samples, and 0.5 or 2.3 about a tenth more or worse.
_SHORTEST_CHORD = 1.3


class Control(ABC):
    """The control variate of one row.

    Attributes:
        known: (1, subsets, outputs) for each order, the part of the values that no sample changes.
        is_flat: Whether it gives no sign that the game moves, beyond what the draws show.
    """

    known: list[Floats]
    is_flat = True

    @abstractmethod
    def estimates(self, sample: Sample) -> list[Floats]:
        """(draws, subsets, outputs) for each order: the rest of the values, by each draw."""


@dataclass(eq=False)
class _RawControl(Control):
    """`gap` is what the values add up to, if a sample's would not do so by themselves."""

    known: list[Floats]
    slopes: Floats
    group_of: Ints
    gap: Floats | None

    def __post_init__(self) -> None:
        self.is_flat = not self.slopes.any()

    def estimates(self, sample: Sample) -> list[Floats]:
        residuals, rises = sample.less_line(self.slopes, self.group_of[sample.others])
        found, request, draws = sample.credit(residuals), sample.pairs.request, sample.draws
        if request.orders[0] == 1:  # the line gives each player an equal share, under any index
            shares = rises / np.maximum(sample.pairs.movers.counts[draws], 1)[:, None]
            found[0] += sample.pairs.games.matters[draws][:, request.read, None] * shares[:, None]
            if self.gap is not None:
                self._make_add_up(found[0], self.gap)
        return found

    def _make_add_up(self, draws: Floats, gap: Floats) -> None:
        """A draw adds up to its own background row's gap, and should to the mean gap.

        The difference has mean 0, so sharing it out by the size of the known values adds no bias.
        """
        known = self.known[0][0]
        sizes = abs(known).sum(axis=1, keepdims=True)
        shares = sizes / sizes.sum() if sizes.any() else np.full_like(sizes, 1 / len(sizes))
        draws += shares * (gap - known.sum(axis=0) - draws.sum(axis=1))[:, None]


class RawControls(ABC):
    """Makes the controls of rows against a background whose rows fall into groups of one slope.

    Attributes:
        group_of: Each background row's group.
    """

    group_of: Ints

    def __init__(self, scale: BentScale, games: list[Game], groups_starts: Floats) -> None:
        """`groups_starts` holds each group's mean raw output."""
        starts, weights = scale.starts, scale.background.weights
        self._games, self._starts, self._base_values = games, groups_starts, scale.base_values
        self._low, self._high = starts.min(axis=0), starts.max(axis=0)
        self._shortest = _SHORTEST_CHORD * np.sqrt(weights @ (starts - weights @ starts) ** 2)
        self._solvers = RecentlyUsed[tuple[Index, int, int], list[Solver]](3)

    def __call__(self, request: Request, is_background_sampled: bool) -> list[Control]:
        rows = np.arange(len(request.ends))
        slopes = np.stack(run_tasks(partial(self._slopes, request), rows.tolist()))
        known, gaps = self._values(request, slopes), [None] * len(rows)
        if is_background_sampled and request.index.is_efficient:
            outputs = request.bend(request.ends[:, None], rows)[:, 0]
            gaps = list(outputs - self._base_values(request.offset, request.y))
        return [
            _RawControl([each[row, None] for each in known], slopes[row], self.group_of, gaps[row])
            for row in rows
        ]

    def _slopes(self, request: Request, row: int) -> Floats:
        """(groups, outputs, k) for the row at this position.

        Hybrid rows wander beyond the two ends, so a chord has a shortest length. It stays
        among outputs that occur, where the bend is sure to be defined.
        """
        end = request.ends[row]
        middle, half = (
            (self._starts + end) / 2,
            np.maximum(abs(end - self._starts), self._shortest) / 2,
        )
        low = np.maximum(middle - half, np.minimum(self._low, end))
        high = np.minimum(middle + half, np.maximum(self._high, end))
        is_moved, rows = np.eye(len(end), dtype=bool), np.full(len(middle), row)
        below, above = (
            request.bend(np.where(is_moved, to[:, None], middle[:, None]), rows)
            for to in (low, high)
        )
        with np.errstate(all="ignore"):
            slopes = (above - below) / (high - low)[:, :, None]
        return np.nan_to_num(slopes.transpose(0, 2, 1), nan=0.0, posinf=0.0, neginf=0.0)

    def _values(self, request: Request, slopes: Floats) -> list[Floats]:
        """The exact values for (n_rows, groups, outputs, k) slopes, laid out as `request.zeros`."""
        values, n_rows = request.zeros(len(slopes)), size_class(len(slopes))
        for order, out in in_steps(list(zip(request.orders, values, strict=True))):
            key, ranks = (request.index, order, n_rows), subset_ranks(len(request.read), order)
            solvers = self._solvers.get(key, partial(self._make_solvers, *key))
            for group, solver in enumerate(in_steps(solvers)):
                places = ranks[np.arange(order), np.searchsorted(request.read, solver.subsets)]
                out[:, places.sum(axis=1)] += self._solve(solver, group, request.rows, slopes)
        return values

    def _make_solvers(self, index: Index, order: int, n_rows: int) -> list[Solver]:
        return [game.solver(index, order, n_rows) for game in self._games]

    @abstractmethod
    def _solve(self, solver: Solver, group: int, rows: Matrix, slopes: Floats) -> Floats: ...


class ControlsByRow(RawControls):
    """Each background row has its own slope, which the game takes as the weight of a pair."""

    def __init__(self, scale: BentScale) -> None:
        super().__init__(scale, [scale.game], scale.starts)
        self._weights, self.group_of = scale.background.weights, np.arange(len(scale.starts))

    def _solve(self, solver: Solver, group: int, rows: Matrix, slopes: Floats) -> Floats:
        by_output = np.moveaxis(slopes * self._weights[:, None, None], 2, 0)
        return np.stack(
            [solver.solve_weighted(rows, own).sum(axis=2) for own in in_steps(list(by_output))],
            axis=2,
        )


class ControlsByGroup(RawControls):
    """Rows with similar raw outputs share a slope, so the time is that of a few raw calls."""

    def __init__(self, scale: BentScale, scores: Floats) -> None:
        """`scores` holds one number for each background row that sums up its raw outputs."""
        rows, weights = scale.background.rows, scale.background.weights
        groups = np.array_split(np.argsort(scores, kind="stable"), min(_N_GROUPS, len(scores)))
        self._shares, games = [weights[group].sum() for group in groups], []
        self.group_of = np.empty(len(scores), np.intp)
        for number, (group, share) in enumerate(zip(groups, self._shares, strict=True)):
            own = Background(rows[group], weights[group] / share)
            games.append(build_game(scale.form, replace(scale.spec, background=own)))
            self.group_of[group] = number
        super().__init__(scale, games, np.array([game.base_value for game in games]))

    def _solve(self, solver: Solver, group: int, rows: Matrix, slopes: Floats) -> Floats:
        return np.einsum("nsk,nok->nso", solver.solve(rows), slopes[:, group] * self._shares[group])
