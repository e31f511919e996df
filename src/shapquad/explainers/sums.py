"""The game of a sum of forms. Every index is linear in the game, so the parts' values add up."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.explainers.game import Game, Solver
from shapquad.explainers.subsets import distinct_subsets, find_subsets
from shapquad.explainers.workers import Workers
from shapquad.indices import Index
from shapquad.models.sums import FormSum, Part
from shapquad.models.trees import TreeEnsemble
from shapquad.tables import is_sparse


def rows_of(part: Part, rows: Matrix) -> Matrix:
    """The part's own columns. Trees read only dense ones."""
    own = rows[:, part.columns]
    return own.toarray() if is_sparse(own) and isinstance(part.form, TreeEnsemble) else own


def require_one_game(form: FormSum) -> None:
    """Refuse, for lack of a background, a sum whose parts would each drop a feature differently."""
    has_trees = {isinstance(p.form, TreeEnsemble) for p in form.parts if len(p.columns)}
    if len(has_trees) > 1:
        raise ValueError(
            "This model adds up trees and linear or kernel models, so it needs a background: "
            "without one, an absent feature means something else to each kind. Pass the training "
            "rows or a sample of them, as in sq.explain(model, X, background)."
        )


def error_gain(parts: Sequence[Part], errors: Sequence[float]) -> float:
    """The largest error in an output of the sum, if each part's outputs are off by these."""
    each = [
        error * abs(part.weights).sum(axis=0) for part, error in zip(parts, errors, strict=True)
    ]
    return float(np.sum(each, axis=0).max())


def _add(total: Floats, values: Floats, part: Part, places: Ints | slice = slice(None)) -> None:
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

    @property
    def longest_product(self) -> int | None:
        lengths = [game.longest_product for _, game in self._games]
        return None if None in lengths else max(length or 0 for length in lengths)

    def predict(self, rows: Matrix, workers: Workers) -> Floats:
        total = np.zeros((rows.shape[0], self._form.n_outputs))
        with workers.in_passes(len(self._games)):
            for part, game in self._games:
                _add(total, game.predict(rows_of(part, rows), workers), part)
        return total

    def count_subsets(self, order: int) -> int:
        listed = sum(game.count_subsets(order) for _, game in self._games)
        return min(listed, math.comb(self._n_players, order))

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        solvers = [game.solver(index, order, n_rows) for _, game in self._games]
        return _SumSolver(self._form, solvers, self._n_players)

    def gradient(
        self, rows: Matrix, probabilities: Floats, workers: Workers
    ) -> tuple[Floats, Floats]:
        value = np.zeros((rows.shape[0], self._form.n_outputs))
        gradient = np.zeros((rows.shape[0], self._n_players, self._form.n_outputs))
        with workers.in_passes(len(self._games)):
            for part, game in self._games:
                own_value, own_gradient = game.gradient(rows_of(part, rows), probabilities, workers)
                _add(value, own_value, part)
                _add(gradient, own_gradient, part)
        return value, gradient


class _SumSolver(Solver):
    def __init__(self, form: FormSum, solvers: Sequence[Solver], n_players: int) -> None:
        self._form, self._solvers = form, solvers
        self.subsets = distinct_subsets(np.concatenate([s.subsets for s in solvers]), n_players)
        self._places: list[Ints | slice] = [
            slice(None)
            if len(solver.subsets) == len(self.subsets)
            else find_subsets(self.subsets, solver.subsets, n_players)
            for solver in solvers
        ]

    def solve(self, rows: Matrix, workers: Workers, pair_weights: Floats | None = None) -> Floats:
        parts = self._form.parts
        total = np.zeros((rows.shape[0], len(self.subsets), self._form.n_outputs))
        with workers.in_passes(len(parts)):
            for part, solver, places in zip(parts, self._solvers, self._places, strict=True):
                targets = abs(part.weights).argmax(axis=1)
                own_weights = None if pair_weights is None else pair_weights[:, :, targets]
                _add(total, solver.solve(rows_of(part, rows), workers, own_weights), part, places)
        return total

    def error_bound(self, rows: Matrix) -> float:
        parts = self._form.parts
        bounds = [
            s.error_bound(rows_of(p, rows)) for p, s in zip(parts, self._solvers, strict=True)
        ]
        return error_gain(parts, bounds)
