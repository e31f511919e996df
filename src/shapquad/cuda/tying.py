"""Keeps a game on the card that holds its arrays, whichever thread calls it."""

from __future__ import annotations

from collections.abc import Callable

from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Game, Solver
from shapquad.data.device import current_card, on_card, require_cuda
from shapquad.indices import Index


def tied(build: Callable[[], Game]) -> Game:
    """The game that `build` makes on this thread's card, where it then stays."""
    require_cuda()
    with on_card(card := current_card()):
        return TiedGame(build(), card)


class TiedGame(Game):
    """A game that was built on `card`, and does all of its work there."""

    def __init__(self, game: Game, card: int) -> None:
        self._game, self._card = game, card
        self.name, self.base_value, self.magnitude = game.name, game.base_value, game.magnitude
        self.longest_product, self.may_cancel = game.longest_product, game.may_cancel

    def count_subsets(self, order: int) -> int:
        return self._game.count_subsets(order)

    def predict(self, rows: Matrix) -> Floats:
        with on_card(self._card):
            return self._game.predict(rows)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        with on_card(self._card):
            return _TiedSolver(self._game.solver(index, order, n_rows), self._card)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        with on_card(self._card):
            return self._game.gradient(rows, probabilities)


class _TiedSolver(Solver):
    def __init__(self, solver: Solver, card: int) -> None:
        self._solver, self._card, self.subsets = solver, card, solver.subsets

    def solve(self, rows: Matrix, pair_weights: Floats | None = None) -> Floats:
        with on_card(self._card):
            return self._solver.solve(rows, pair_weights)

    def error_bound(self, rows: Matrix) -> float:
        return self._solver.error_bound(rows)
