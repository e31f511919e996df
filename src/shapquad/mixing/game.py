"""The interventional game of a `MixedForm`, as the mean of the games of pairs of rows.

If each column has few players, a few hybrid rows for each pair show all that the columns can be.
Trees and linear models turn those into clauses, whose values have a closed form at any width. In
any other case, each coalition's hybrid row goes through the user's code.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, in_batches
from shapquad.core.game import Game, GameSpec, Solver
from shapquad.core.pair_games import LANE_BITS, PairCosts, PairGames, RowPairs
from shapquad.core.probing import encode_hybrids
from shapquad.core.registry import build_game as build_inner_game
from shapquad.core.subsets import all_subsets
from shapquad.core.threads import in_steps, run_tasks, set_up
from shapquad.data import Table
from shapquad.data.convert import as_dense
from shapquad.data.hybrids import Hybrids
from shapquad.indices import Index
from shapquad.mixing.calling import CalledPairGames
from shapquad.mixing.covering import covering
from shapquad.models.mixed import InputRows, MixedForm

_NANOSECONDS_PER_HYBRID = 2000.0  # to make one row and take it through typical code
_COST_OF_MIXED_FORKS = 2  # times that of plain ones, since subtrees are visited several times


class MixedGame(Game):
    name = "interventional"

    def __init__(self, form: MixedForm, spec: GameSpec) -> None:
        assert spec.background is not None
        self.form, self.background, self.read = form, spec.background, np.unique(spec.players)
        encoded = replace(spec.background, rows=spec.background.rows.columns)
        own = replace(spec, players=form.of_column, background=encoded)
        self._inner, self._n_players = build_inner_game(form.inner, own), spec.n_players
        self.base_value, self.magnitude = self._inner.base_value, self._inner.magnitude
        is_few = max(map(len, form.mixed.values())) <= LANE_BITS
        self.weighs_pairs = is_few and self._inner.has_clauses
        self.calls_model = not self.weighs_pairs
        self.pair_costs = PairCosts(*[_NANOSECONDS_PER_HYBRID] * 3)
        if not self.calls_model:
            self._coalitions, self._layout = covering(form, spec.n_players)
            pair, in_cube, in_block = self._inner.pair_costs
            pair = _COST_OF_MIXED_FORKS * pair + _NANOSECONDS_PER_HYBRID * len(self._coalitions)
            self.pair_costs = PairCosts(pair, in_cube, 2 * in_block)

    def predict(self, rows: InputRows) -> Floats:
        return self._inner.predict(rows.columns)

    def count_subsets(self, order: int) -> int:
        return math.comb(len(self.read), order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return _MixedSolver(self, index, order)

    def gradient(self, rows: Any, probabilities: Floats) -> tuple[Floats, Floats]:
        raise ValueError(
            "This model makes columns from several features, so it has no exact gradient. Put the "
            "features of each such column in one group, with groups=."
        )

    def pair_games(self, pairs: RowPairs) -> PairGames:
        rows, others = pairs.rows, pairs.others
        hybrids = Hybrids(rows.table, others.table, self.form.of_input)
        row, other = np.indices((rows.shape[0], others.shape[0])).reshape(2, -1)
        if self.calls_model:
            matters = np.zeros((len(row), self._n_players), bool)
            differing, inputs = np.nonzero(hybrids.differences(row, other))
            matters[differing, self.form.of_input[inputs]] = True
            matters &= np.isin(np.arange(self._n_players), self.read)
            with set_up():
                starts = self.predict(others)[other]
            return CalledPairGames(hybrids, row, other, matters, starts, self._predict_hybrids)
        n_hybrids, present = len(self._coalitions), np.repeat(self._coalitions, len(row), axis=0)
        table = hybrids.table(np.tile(row, n_hybrids), np.tile(other, n_hybrids), present)
        ends = as_dense(others.columns)[other], as_dense(rows.columns)[row]
        columns = np.concatenate([*ends, as_dense(encode_hybrids(self.form.encode, table))])
        mixtures = self._layout._replace(columns=columns.reshape(n_hybrids + 2, len(row), -1))
        return self._inner.pair_games(RowPairs(rows.columns, others.columns, mixtures))

    def _predict_hybrids(self, table: Table) -> Floats:
        with set_up():
            return self._inner.predict(encode_hybrids(self.form.encode, table))

    def pairs_at_once(self, n_values: int) -> int:
        """As many as take a step's time and fit in a task's memory, if each has so many values."""
        n_columns = self.form.n_features + len(self.form.of_input)
        width = (len(self._coalitions) + 2) * n_columns + n_values * self.form.n_outputs
        by_time = budgets.STEP_NANOSECONDS / self.pair_costs.pair
        return max(1, int(min(by_time, budgets.TASK_BYTES / (8 * width))))


build_game = MixedGame


class _MixedSolver(Solver):
    def __init__(self, game: MixedGame, index: Index, order: int) -> None:
        self._game, self._wanted = game, (index, order, game.read)
        self.subsets = game.read[all_subsets(len(game.read), order)]

    def solve(self, rows: InputRows) -> Floats:
        weights = self._game.background.weights[:, None]
        shape = rows.shape[0], len(weights), self._game.form.n_outputs
        return self.solve_weighted(rows, np.broadcast_to(weights, shape))

    def solve_weighted(self, rows: InputRows, pair_weights: Floats) -> Floats:
        game, (n_rows, n_others, n_outputs) = self._game, pair_weights.shape
        size = game.pairs_at_once(len(self.subsets))
        values = np.zeros((n_rows, len(self.subsets), n_outputs))

        def add(batch: Ints) -> None:
            for others in in_steps(in_batches(n_others, size)):
                games = game.pair_games(RowPairs(rows[batch], game.background.rows[others]))
                found = games.values(*self._wanted).reshape(n_outputs, len(batch), len(others), -1)
                weights = pair_weights[batch[:, None], others]
                values[batch] += np.einsum("knbs,nbk->nsk", found, weights)

        batches = in_batches(n_rows, size // n_others) if values.size else []
        run_tasks(add, batches, [len(batch) for batch in batches])
        return values
