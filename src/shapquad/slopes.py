"""The interventional game of x * slope(row), from games of the slope's trees.

A hybrid row's x is the explained row's if its player is present, and else the background row's:

    worth = x * mean of [present] slope(hybrid)  +  mean of b * [absent] slope(hybrid)

Both brackets are a split on a *gate*: a column of that player's that is 1 in the one row and 0 in
the other. So the first term is a tree game times the row's x, and the second is a tree game whose
background weights are multiplied by b. Trees only add weights up, so these may have any sign.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.core import registry
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.core.pair_games import Blocks, Cube, PairCosts, PairGames, RowPairs
from shapquad.indices import Index
from shapquad.models.slopes import VaryingSlope


def _factors(form: VaryingSlope, rows: Matrix) -> Floats:
    """Each row's x."""
    factors = np.array(rows[:, form.columns[-1]], np.float64)
    if np.isinf(factors).any():
        raise ValueError(
            "A feature that the model's linear leaves multiply holds infinity, so the model has "
            "no finite output. Clip or replace these values."
        )
    return np.nan_to_num(factors, copy=False)


def _gated(form: VaryingSlope, rows: Matrix, gate: float) -> Floats:
    gated = rows.take(form.columns, axis=1)
    gated[:, -1] = gate
    return gated


@dataclass(frozen=True, eq=False)
class _GatedRows:
    """`_gated` rows, made slice by slice, which is how trees read a background.

    Each feature has two games, so copies would take many times the background's size.
    """

    form: VaryingSlope
    rows: Matrix
    gate: float

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, own: slice) -> Floats:
        return _gated(self.form, self.rows[own], self.gate)


class SlopeGame(Game):
    name = "interventional"

    def __init__(self, form: VaryingSlope, spec: GameSpec) -> None:
        assert spec.background is not None
        self._form, of_trees = form, replace(spec, players=spec.players[form.columns])

        def game_against(gate: float, weights: Floats) -> Game:
            background = Background(_GatedRows(form, others, gate), weights)
            return registry.build_game(form.gated, replace(of_trees, background=background))

        others, weights = spec.background.rows, spec.background.weights
        moments = weights * _factors(form, others)
        self._present, self._absent = game_against(0, weights), game_against(1, moments)
        self.base_value = self._absent.base_value
        self.magnitude = self._present.magnitude * abs(moments).sum()
        self.longest_product = self._present.longest_product
        self.pair_costs = PairCosts.total([self._present.pair_costs] * 2)

    def predict(self, rows: Matrix) -> Floats:
        form = self._form
        return _factors(form, rows)[:, None] * self._present.predict(_gated(form, rows, 1))

    def count_subsets(self, order: int) -> int:
        return self._present.count_subsets(order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        games = self._present, self._absent
        return _SlopeSolver(self._form, *(game.solver(index, order, n_rows) for game in games))

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        factors = _factors(self._form, rows)[:, None]
        value, slopes = self._present.gradient(_gated(self._form, rows, 1), probabilities)
        absent = self._absent.gradient(_gated(self._form, rows, 0), probabilities)
        return value * factors + absent[0], slopes * factors[:, None] + absent[1]

    def pair_games(self, pairs: RowPairs) -> PairGames:
        form, (rows, others, _) = self._form, pairs
        present, absent = (
            self._present.pair_games(
                RowPairs(_gated(form, rows, gate), _gated(form, others, 1 - gate))
            )
            for gate in (1, 0)
        )
        of_row, of_other = np.meshgrid(_factors(form, rows), _factors(form, others), indexing="ij")
        return _ScaledPairGames([(present, of_row.ravel()), (absent, of_other.ravel())])


build_game = SlopeGame


class _SlopeSolver(Solver):
    """The games have the same trees, so their solvers list the same subsets."""

    def __init__(self, form: VaryingSlope, present: Solver, absent: Solver) -> None:
        self._form, self._present, self._absent = form, present, absent
        self.subsets = present.subsets

    def solve(self, rows: Matrix) -> Floats:
        opened, closed = (_gated(self._form, rows, gate) for gate in (1, 0))
        values = _factors(self._form, rows)[:, None, None] * self._present.solve(opened)
        return values + self._absent.solve(closed)

    def count_kept_bytes(self) -> float:
        return self._present.count_kept_bytes() + self._absent.count_kept_bytes()


class _ScaledPairGames(PairGames):
    """The sum of some pair games, each times a factor for each pair."""

    def __init__(self, parts: list[tuple[PairGames, Floats]]) -> None:
        self._parts = parts
        self.matters = np.logical_or.reduce([part.matters for part, _ in parts])

    def in_blocks(self, blocks: Blocks) -> Floats:
        return self._sum(blocks, lambda part: part.in_blocks(blocks))

    def in_cube(self, cube: Cube) -> Floats:
        return self._sum(cube, lambda part: part.in_cube(cube))

    def _sum(self, coalitions: Blocks | Cube, gains_of: Callable[[PairGames], Floats]) -> Floats:
        first, *rest = (gains_of(part) * own[coalitions.pairs, None] for part, own in self._parts)
        return sum(rest, first)
