"""The interventional games of linear models, and of their exponentials."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Background, Game, Solver
from shapquad.core.pair_games import PairCosts, PairGames, RowPairs
from shapquad.core.threads import run_on_rows
from shapquad.data import is_sparse
from shapquad.data.convert import as_dense
from shapquad.indices import Index
from shapquad.models.products import LinearModel, LogLinearModel, Term
from shapquad.products.pair_games import (
    LogLinearPairGames,
    linear_pair_games,
    mixed_linear_pair_games,
)
from shapquad.products.spec import ActivePlayers
from shapquad.products.term_sum import ProductSolver, TermSum, require_finite, split_into_tasks

_LEAST_UNIT = 1e-150  # stands in for a base value that underflows, and leaves room above it


class LinearGame(Game):
    """A column adds weight * (x - b) to every coalition, so all indices agree and none interact."""

    name, longest_product, has_clauses = "interventional", 1, True

    def __init__(self, model: LinearModel, players: ActivePlayers, background: Background) -> None:
        self._model, self._players = model, players
        self._weights = model.weights[players.columns]
        others = players.sort(background.rows)
        self._mean = others.T @ background.weights
        self.base_value = model.intercept + self._mean @ self._weights
        sizes = abs(others).T @ background.weights
        self.magnitude = np.abs(model.intercept) + sizes @ model.weight_sizes[players.columns]
        self.pair_costs = _pair_costs(model)

    def predict(self, rows: Matrix) -> Floats:
        return _linear_output(self._model, rows)

    def count_subsets(self, order: int) -> int:
        return self._players.count if order == 1 else 0

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return _LinearSolver(self, self._players, order)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        slopes = self._players.for_all_players(self.values(rows))
        return self.base_value + np.einsum("rp,rpk->rk", probabilities, slopes), slopes

    def pair_games(self, pairs: RowPairs) -> PairGames:
        if pairs.mixtures is None:
            return linear_pair_games(self._model, self._players, pairs.rows, pairs.others)
        return mixed_linear_pair_games(self._model, self._players.n_players, pairs.mixtures)

    def values(self, rows: Matrix) -> Floats:
        """The active players' values, (n_rows, n_active, n_outputs)."""
        players = self._players
        out = np.empty((rows.shape[0], players.count, self._model.n_outputs))

        def fill(task: slice) -> None:
            gaps = as_dense(players.sort(rows[task])) - self._mean
            parts = gaps[:, :, None] * self._weights
            if players.count < len(players.columns):
                parts = np.add.reduceat(parts, players.starts, axis=1)
            out[task] = parts

        run_on_rows(fill, split_into_tasks(len(out), self._weights.size))
        return require_finite(out)


class _LinearSolver(Solver):
    def __init__(self, game: LinearGame, players: ActivePlayers, order: int) -> None:
        self._game = game
        self.subsets = players.ids[:, None] if order == 1 else np.zeros((0, order), np.int64)

    def solve(self, rows: Matrix) -> Floats:
        if len(self.subsets):
            return self._game.values(rows)
        return np.zeros((rows.shape[0], 0, len(self._game.base_value)))


class LogLinearGame(Game):
    """f(hybrid of x and b) = f(b) * product over present j of exp(weight_j (x_j - b_j)).

    So the interventional game is a factor-dropping one, whose centres are the background rows.
    """

    name, may_cancel = "interventional", True

    def __init__(
        self,
        model: LogLinearModel,
        players: ActivePlayers,
        background: Background,
        tolerance: float | None,
    ) -> None:
        self._exponent, self._players, self._tolerance = model.exponent, players, tolerance
        self.pair_costs = _pair_costs(model.exponent)
        self.base_value = background.weights @ self.predict(background.rows)
        self.magnitude = np.maximum(self.base_value, _LEAST_UNIT)
        # f(b) goes in as a logarithm, since it may underflow where its hybrids do not.
        log_scales = _linear_output(model.exponent, background.rows)[:, 0] - np.log(self.magnitude)
        coefficients = background.weights[:, None] * self.magnitude
        rates = model.exponent.weights[:, 0]
        term = Term(background.rows, coefficients, "log-linear", rates, log_scales)
        self._terms = TermSum((term,), players, None)

    def predict(self, rows: Matrix) -> Floats:
        with np.errstate(over="ignore"):
            return require_finite(np.exp(_linear_output(self._exponent, rows)))

    def count_subsets(self, order: int) -> int:
        return self._players.count_subsets(order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return ProductSolver(self._terms, index, order, self._tolerance)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        return self._terms.gradient(rows, probabilities)

    def pair_games(self, pairs: RowPairs) -> PairGames:
        rows, others, _ = pairs
        exponent = linear_pair_games(self._exponent, self._players, rows, others)
        return LogLinearPairGames(exponent, np.tile(self.predict(others), (rows.shape[0], 1)))


def _pair_costs(model: LinearModel) -> PairCosts:
    return PairCosts(
        500 + 30 * model.weights.size, 0.5 * model.n_outputs, 0.03 * model.weights.size
    )


def _linear_output(model: LinearModel, rows: Matrix) -> Floats:
    if is_sparse(rows):
        return model.intercept + rows @ model.weights
    # One product a row: a matrix product's rounding would depend on how the rows are chunked.
    return model.intercept + (np.ascontiguousarray(rows, np.float64)[:, None] @ model.weights)[:, 0]
