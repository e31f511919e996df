"""The game of a sum of forms. Every index is linear in the game, so the parts' values add up."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, Matrix
from shapquad.core import registry
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.core.pair_games import PairCosts, PairGames, RowPairs, SummedPairGames, select_columns
from shapquad.core.subsets import distinct_subsets, find_subsets
from shapquad.core.threads import in_steps
from shapquad.indices import Index
from shapquad.models.sums import FormSum, SumPart


def build_game(form: FormSum, spec: GameSpec) -> Game:
    background, tolerance = spec.background, spec.tolerance
    # Without a background, an absent feature means something else to each family of forms.
    families = {registry.module_of(p.form, spec.device) for p in form.parts if len(p.columns)}
    if background is None and len(families) > 1:
        raise ValueError(
            "This model adds up trees and linear or kernel models, so it needs a background: "
            "without one, an absent feature means something else to each kind. Pass the training "
            "rows or a sample of them, as in sq.explain(model, X, background)."
        )
    if tolerance:  # shared among the parts, so that their errors together stay within it
        tolerance /= max(1.0, error_gain(form.parts, [1.0] * len(form.parts)))
    if any((part.weights < 0).any() for part in form.parts):
        spec = replace(spec, dtype=np.float64)  # a difference can be far smaller than its parts
    games = []
    for part in form.parts:
        own = background and Background(rows_of(part, background.rows), background.weights)
        given = replace(
            spec, players=spec.players[part.columns], background=own, tolerance=tolerance
        )
        games.append(registry.build_game(part.form, given))
    return SumGame(form, games, spec.n_players)


def rows_of(part: SumPart, rows: Matrix) -> Matrix:
    """The columns of `rows` that the part reads."""
    if isinstance(rows, np.ndarray) and np.array_equal(part.columns, np.arange(rows.shape[1])):
        return rows
    return select_columns(rows, part.columns, part.form.reads_sparse)


def error_gain(parts: Sequence[SumPart], errors: Sequence[float]) -> float:
    """The largest error in an output of the sum, if each part's outputs are off by these."""
    each = [
        error * abs(part.weights).sum(axis=0) for part, error in zip(parts, errors, strict=True)
    ]
    return float(np.sum(each, axis=0).max())


def _add(total: Floats, values: Floats, part: SumPart, places: Ints | slice = slice(None)) -> None:
    """total[..., places, :] += values @ part.weights, at the cost of the non-zero weights."""
    for own, target in np.argwhere(part.weights):
        total[..., places, target] += part.weights[own, target] * values[..., own]


class SumGame(Game):
    """`games[i]` is the game of `form.parts[i]`, and all have the same players."""

    def __init__(self, form: FormSum, games: Sequence[Game], n_players: int) -> None:
        self._form, self._n_players = form, n_players
        self._games = list(zip(form.parts, games, strict=True))
        # A part that reads no column is a constant in any game, so it does not name the sum's.
        self.name = max(self._games, key=lambda pair: len(pair[0].columns))[1].name
        self.base_value = np.sum([g.base_value @ p.weights for p, g in self._games], axis=0)
        self.magnitude = np.sum([g.magnitude @ abs(p.weights) for p, g in self._games], axis=0)
        lengths = [game.longest_product for game in games]
        self.longest_product = None if None in lengths else max(length or 0 for length in lengths)
        self.pair_costs = PairCosts.total([game.pair_costs for game in games])
        self.has_clauses = all(game.has_clauses for game in games)
        self.may_cancel = any(game.may_cancel for game in games)

    def predict(self, rows: Matrix) -> Floats:
        total = np.zeros((rows.shape[0], self._form.n_outputs))
        for part, game in in_steps(self._games):
            _add(total, game.predict(rows_of(part, rows)), part)
        return total

    def count_subsets(self, order: int) -> int:
        listed = sum(game.count_subsets(order) for _, game in self._games)
        return min(listed, math.comb(self._n_players, order))

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        makers = [partial(game.solver, index, order, n_rows) for _, game in self._games]
        return _SumSolver(self._form, makers, self._n_players)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        value = np.zeros((rows.shape[0], self._form.n_outputs))
        gradient = np.zeros((rows.shape[0], self._n_players, self._form.n_outputs))
        for part, game in in_steps(self._games):
            own_value, own_gradient = game.gradient(rows_of(part, rows), probabilities)
            _add(value, own_value, part)
            _add(gradient, own_gradient, part)
        return value, gradient

    def pair_games(self, pairs: RowPairs) -> PairGames:
        return SummedPairGames(
            [
                (
                    game.pair_games(pairs.of_columns(part.columns, part.form.reads_sparse)),
                    part.weights,
                )
                for part, game in self._games
            ]
        )


class _SumSolver(Solver):
    """The parts' tables share a budget. A solver whose tables do not fit is replaced after use."""

    def __init__(
        self, form: FormSum, makers: Sequence[Callable[[], Solver]], n_players: int
    ) -> None:
        self._form, self._makers = form, makers
        self._solvers = solvers = [make() for make in makers]
        self.subsets = distinct_subsets(np.concatenate([s.subsets for s in solvers]), n_players)
        self._places: list[Ints | slice] = [
            slice(None)
            if len(solver.subsets) == len(self.subsets)
            else find_subsets(self.subsets, solver.subsets, n_players)
            for solver in solvers
        ]

    def solve(self, rows: Matrix) -> Floats:
        total = np.zeros((rows.shape[0], len(self.subsets), self._form.n_outputs))
        room = budgets.WORKING_BYTES / 2  # the rest is for the part in use, and for the rows
        for at, part in in_steps(list(enumerate(self._form.parts))):
            _add(total, self._solvers[at].solve(rows_of(part, rows)), part, self._places[at])
            if (kept_bytes := self._solvers[at].count_kept_bytes()) > room:
                self._solvers[at] = self._makers[at]()
            else:
                room -= kept_bytes
        return total

    def count_kept_bytes(self) -> float:
        return sum(solver.count_kept_bytes() for solver in self._solvers)

    def error_bound(self, rows: Matrix) -> float:
        pairs = zip(self._form.parts, self._solvers, strict=True)
        return error_gain(self._form.parts, [s.error_bound(rows_of(p, rows)) for p, s in pairs])
