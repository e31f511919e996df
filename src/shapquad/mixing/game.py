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
from shapquad.core.pair_games import LANE_BITS, LANES, PairCosts, PairGames, RowPairs
from shapquad.core.probing import encode_hybrids
from shapquad.core.registry import build_game as build_inner_game
from shapquad.core.subsets import all_subsets
from shapquad.core.threads import in_steps, n_threads, run_tasks, set_up
from shapquad.data import as_table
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
        self.inner, self._n_players = build_inner_game(form.inner, own), spec.n_players
        self.base_value, self.magnitude = self.inner.base_value, self.inner.magnitude
        is_few = max(map(len, form.mixed.values())) <= LANE_BITS
        self.weighs_pairs = is_few and self.inner.has_clauses
        self.calls_model = not self.weighs_pairs
        self.pair_costs = PairCosts(*[_NANOSECONDS_PER_HYBRID] * 3)
        if not self.calls_model:
            self._coalitions, self._layout = covering(form, spec.n_players)
            pair, in_cube, in_block = self.inner.pair_costs
            pair = _COST_OF_MIXED_FORKS * pair + _NANOSECONDS_PER_HYBRID * len(self._coalitions)
            self.pair_costs = PairCosts(pair, in_cube, 2 * in_block)

    def predict(self, rows: InputRows) -> Floats:
        return self.inner.predict(rows.columns)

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
        rows, others, _ = pairs
        if not self.calls_model:
            return self.inner.pair_games(self.with_mixtures(rows, others))
        hybrids = Hybrids(rows.table, others.table, self.form.of_input)
        row, other = np.indices((rows.shape[0], others.shape[0])).reshape(2, -1)
        players = np.arange(self._n_players)
        matters = hybrids.matters(row, other, players) & np.isin(players, self.read)
        with set_up():
            outputs = self.predict(others)[other], self.predict(rows)[row]
        given = hybrids, row, other, players, matters
        return CalledPairGames(*given, *outputs, self._predict_hybrids)

    def with_mixtures(self, rows: InputRows, others: InputRows) -> RowPairs:
        """The pairs as the inner game takes them."""
        row, other = np.indices((rows.shape[0], others.shape[0])).reshape(2, -1)
        n_hybrids, present = len(self._coalitions), np.repeat(self._coalitions, len(row), axis=0)
        hybrids = Hybrids(rows.table, others.table, self.form.of_input)
        table = hybrids.table(np.tile(row, n_hybrids), np.tile(other, n_hybrids), present)
        ends = as_dense(others.columns)[other], as_dense(rows.columns)[row]
        columns = np.concatenate([*ends, as_dense(encode_hybrids(self.form.encode, table))])
        mixtures = self._layout._replace(columns=columns.reshape(n_hybrids + 2, len(row), -1))
        self.form.check_pairs(rows.table, others.table, mixtures.columns, self._coalitions)
        return RowPairs(rows.columns, others.columns, mixtures)

    def _predict_hybrids(self, hybrids: Any) -> Floats:
        with set_up():
            return self.inner.predict(encode_hybrids(self.form.encode, as_table(hybrids)))

    @property
    def numbers_per_pair(self) -> int:
        """In its hybrid rows, before and after encoding."""
        return (len(self._coalitions) + 2) * (self.form.n_features + len(self.form.of_input))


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
        values = np.zeros((n_rows, len(self.subsets), n_outputs))
        # The user's code costs much for each call, while clauses are fastest in the cache.
        by_time = int(budgets.STEP_NANOSECONDS / 8 / game.pair_costs.pair)
        in_step = min(max(LANES, by_time), budgets.TASK_BYTES // max(1, values[:1].nbytes))
        in_call = budgets.TASK_BYTES // (8 * game.numbers_per_pair)

        def add(batch: Ints) -> None:
            for others in in_steps(in_batches(n_others, min(in_call, in_step))):
                pairs = game.with_mixtures(rows[batch], game.background.rows[others])
                for own in in_steps(in_batches(len(batch), in_step // len(others))):
                    found = game.inner.pair_games(pairs.of_rows(own[0], own[-1] + 1)).values(
                        *self._wanted
                    )
                    found = found.reshape(n_outputs, len(own), len(others), -1)
                    weights = pair_weights[batch[own, None], others]
                    values[batch[own]] += np.einsum("knbs,nbk->nsk", found, weights)

        size = min(in_call // n_others, -(-n_rows // n_threads()))
        batches = in_batches(n_rows, size) if values.size else []
        run_tasks(add, batches, [len(batch) for batch in batches])
        return values
