"""Keeps a game on the card that holds its arrays, whichever thread calls it."""

from __future__ import annotations

from shapquad.arrays import Floats, Matrix
from shapquad.explainers.game import Game, Solver
from shapquad.explainers.workers import Workers
from shapquad.indices import Index
from shapquad.tables.device import on_card


class TiedGame(Game):
    """A game that was built on `card`, and does all of its work there."""

    def __init__(self, game: Game, card: int) -> None:
        self._game, self._card = game, card
        self.name, self.base_value, self.magnitude = game.name, game.base_value, game.magnitude

    @property
    def longest_product(self) -> int | None:
        return self._game.longest_product

    def count_subsets(self, order: int) -> int:
        return self._game.count_subsets(order)

    def predict(self, rows: Matrix, workers: Workers) -> Floats:
        with on_card(self._card):
            return self._game.predict(rows, workers)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        with on_card(self._card):
            return _TiedSolver(self._game.solver(index, order, n_rows), self._card)

    def gradient(
        self, rows: Matrix, probabilities: Floats, workers: Workers
    ) -> tuple[Floats, Floats]:
        with on_card(self._card):
            return self._game.gradient(rows, probabilities, workers)


class _TiedSolver(Solver):
    def __init__(self, solver: Solver, card: int) -> None:
        self._solver, self._card, self.subsets = solver, card, solver.subsets

    def solve(self, rows: Matrix, workers: Workers, pair_weights: Floats | None = None) -> Floats:
        with on_card(self._card):
            return self._solver.solve(rows, workers, pair_weights)

    def error_bound(self, rows: Matrix) -> float:
        return self._solver.error_bound(rows)
