"""Control variates: multiples of the raw game that come close to a bent one, with exact values.

Any multiple leaves the estimate unbiased, and a good one leaves little to sample. We take the bend's
slope between the background row's raw output and the explained row's.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.coalitions.bent_pairs import BendOfRows, Wanted
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.core.registry import build_game
from shapquad.core.subsets import subset_ranks
from shapquad.core.threads import in_steps
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed
from shapquad.models.form import Form

# A large background's rows share this many slopes. Each has a game and tables of its own.
_N_GROUPS = 6


class Control(ABC):
    """The control of every row against a background whose rows fall into groups of one slope.

    Attributes:
        group_of: Each background row's group.
    """

    group_of: Ints

    def __init__(self, starts: Floats, weights: Floats, groups_starts: Floats) -> None:
        """`starts` are the background's raw outputs, and `groups_starts` the groups' means."""
        self._starts, self._low, self._high = groups_starts, starts.min(axis=0), starts.max(axis=0)
        self._spread = np.sqrt(weights @ (starts - weights @ starts) ** 2)
        self._solvers = RecentlyUsed[tuple[Index, int, int], list[Solver]](3)

    def slopes(self, bend: BendOfRows, row: int, end: Floats) -> Floats:
        """(groups, outputs, k) for the row at this position, whose raw output is `end`.

        Hybrid rows wander beyond the two ends, so a chord is at least as long as the background's
        spread. It stays among outputs that occur, where the bend is sure to be defined.
        """
        middle, half = (
            (self._starts + end) / 2,
            np.maximum(abs(end - self._starts), self._spread) / 2,
        )
        low = np.maximum(middle - half, np.minimum(self._low, end))
        high = np.minimum(middle + half, np.maximum(self._high, end))
        is_moved, rows = np.eye(len(end), dtype=bool), np.full(len(middle), row)
        below, above = (
            bend(np.where(is_moved, to[:, None], middle[:, None]), rows) for to in (low, high)
        )
        with np.errstate(all="ignore"):
            slopes = (above - below) / (high - low)[:, :, None]
        return np.nan_to_num(slopes.transpose(0, 2, 1), nan=0.0, posinf=0.0, neginf=0.0)

    def values(self, rows: Matrix, slopes: Floats, wanted: Wanted) -> list[Floats]:
        """The exact values for (n_rows, groups, outputs, k) slopes, as `wanted` lays them out."""
        values, n_rows = wanted.zeros(rows.shape[0]), 1 << max(1, rows.shape[0] - 1).bit_length()
        for order, out in in_steps(list(zip(wanted.orders, values, strict=True))):
            key, ranks = (wanted.index, order, n_rows), subset_ranks(len(wanted.read), order)
            solvers = self._solvers.get(key, lambda: [game.solver(*key) for game in self._games])  # noqa: B023
            for group, solver in enumerate(in_steps(solvers)):
                members = np.searchsorted(wanted.read, solver.subsets)
                out[:, ranks[np.arange(order), members].sum(axis=1)] += self._solve(
                    solver, group, rows, slopes
                )
        return values

    _games: list[Game]

    @abstractmethod
    def _solve(self, solver: Solver, group: int, rows: Matrix, slopes: Floats) -> Floats: ...


class ControlByRow(Control):
    """Each background row has its own slope, which the game takes as the weight of a pair."""

    def __init__(self, game: Game, background: Background, starts: Floats) -> None:
        super().__init__(starts, background.weights, starts)
        self._games, self._weights = [game], background.weights
        self.group_of = np.arange(len(starts))

    def _solve(self, solver: Solver, group: int, rows: Matrix, slopes: Floats) -> Floats:
        by_output = np.moveaxis(slopes * self._weights[:, None, None], 2, 0)
        return np.stack(
            [solver.solve_weighted(rows, own).sum(axis=2) for own in in_steps(list(by_output))],
            axis=2,
        )


class ControlByGroup(Control):
    """Rows with similar raw outputs share a slope, so the time follows rows plus background rows."""

    def __init__(self, form: Form, spec: GameSpec, starts: Floats, ordered: Ints) -> None:
        """`ordered` lists the background's rows so that neighbours have similar outputs."""
        assert spec.background is not None
        rows, weights = spec.background.rows, spec.background.weights
        groups = np.array_split(ordered, min(_N_GROUPS, len(ordered)))
        self._shares, self._games = [weights[group].sum() for group in groups], []
        self.group_of = np.empty(len(starts), np.intp)
        for number, (group, share) in enumerate(zip(groups, self._shares, strict=True)):
            own = Background(rows[group], weights[group] / share)
            self._games.append(build_game(form, replace(spec, background=own)))
            self.group_of[group] = number
        super().__init__(starts, weights, np.array([game.base_value for game in self._games]))

    def _solve(self, solver: Solver, group: int, rows: Matrix, slopes: Floats) -> Floats:
        return np.einsum("nsk,nok->nso", solver.solve(rows), slopes[:, group] * self._shares[group])
