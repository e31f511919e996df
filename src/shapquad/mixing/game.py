"""The interventional game of a `MixedForm`, as the mean of the games of pairs of rows.

If each column has few players, a few hybrid rows for each pair show all that the columns can be.
Trees and linear models turn those into clauses, whose values have a closed form at any width. In
any other case, each coalition's hybrid row goes through the user's code.

A solver takes only the terms that read a mixed column through pairs, and rows that are alike in all
that those terms read only once.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, in_batches
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.core.pair_games import LANE_BITS, LANES, PairCosts, PairGames, RowPairs
from shapquad.core.probing import encode_hybrids
from shapquad.core.registry import build_game as build_inner_game
from shapquad.core.subsets import all_subsets, find_subsets
from shapquad.core.threads import in_steps, n_threads, run_tasks, set_up
from shapquad.data import as_table
from shapquad.data.hybrids import Hybrids
from shapquad.data.repeats import distinct_rows
from shapquad.indices import Index
from shapquad.lazy import cached_property
from shapquad.mixing.calling import CalledPairGames
from shapquad.mixing.mixtures import MixtureMaker
from shapquad.mixing.parting import parted
from shapquad.models.mixed import InputRows, MixedForm

_NANOSECONDS_PER_HYBRID = 2000.0  # to make one row and take it through typical code
_FEWEST_PAIRS_IN_A_STEP = 4 * LANES  # so that most lanes are in use
_COST_OF_MIXED_FORKS = 2  # times that of plain ones, since subtrees are visited several times


class MixedGame(Game):
    name = "interventional"

    def __init__(self, form: MixedForm, spec: GameSpec) -> None:
        assert spec.background is not None
        self.form, self.background, self.read = form, spec.background, np.unique(spec.players)
        encoded = replace(spec.background, rows=spec.background.rows.columns)
        self._spec = replace(spec, players=form.of_column, background=encoded)
        self.inner, self.n_players = build_inner_game(form.inner, self._spec), spec.n_players
        self.base_value, self.magnitude = self.inner.base_value, self.inner.magnitude
        is_few = max(map(len, form.mixed.values())) <= LANE_BITS
        self.weighs_pairs = is_few and self.inner.has_clauses
        self.calls_model = not self.weighs_pairs
        self.pair_costs = PairCosts(*[_NANOSECONDS_PER_HYBRID] * 3)
        if not self.calls_model:
            self._mixtures = MixtureMaker(form, spec.n_players)
            self.pair_costs = self.costs_of(self.inner)

    def costs_of(self, inner: Game) -> PairCosts:
        """With the making of hybrids, for the inner game or a part of it."""
        pair, in_cube, in_block = inner.pair_costs
        pair = _COST_OF_MIXED_FORKS * pair + _NANOSECONDS_PER_HYBRID * (
            self._mixtures.n_hybrids - 2
        )
        return PairCosts(pair, in_cube, 2 * in_block)

    def inputs_of(self, players: Ints) -> Ints:
        return np.flatnonzero(np.isin(self.form.of_input, players))

    @cached_property
    def parts(self) -> tuple[Game | None, _Paired | None]:
        """The games of the terms that read no mixed column, and of the rest."""
        form, background = self.form, self.background
        plain, mixed, columns = parted(form.inner, np.isin(range(form.n_features), [*form.mixed]))
        of_plain = None if plain is None else build_inner_game(plain, self._spec)
        if mixed is None:
            return of_plain, None
        players = [form.mixed.get(column, (form.of_column[column],)) for column in columns.tolist()]
        read = np.unique(np.concatenate(players))
        firsts, kinds = distinct_rows(background.rows.table, self.inputs_of(read))
        rows = background.rows[firsts] if len(firsts) < len(kinds) else background.rows
        # Its pairs bring their own rows, so any background will do.
        spec = replace(self._spec, background=Background(rows.columns[:1], np.ones(1)))
        others = Background(rows, np.bincount(kinds, background.weights).astype(np.float64))
        return of_plain, _Paired(build_inner_game(mixed, spec), read, others)

    def predict(self, rows: InputRows) -> Floats:
        return self.inner.predict(rows.columns)

    def count_subsets(self, order: int) -> int:
        return math.comb(len(self.read), order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        return _MixedSolver(self, index, order, n_rows)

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
        players = np.arange(self.n_players)
        matters = hybrids.matters(row, other, players) & np.isin(players, self.read)
        with set_up():
            outputs = self.predict(others)[other], self.predict(rows)[row]
        given = hybrids, row, other, players, matters
        return CalledPairGames(*given, *outputs, self._predict_hybrids)

    def with_mixtures(self, rows: InputRows, others: InputRows) -> RowPairs:
        """The pairs as the inner game takes them."""
        return RowPairs(rows.columns, others.columns, self._mixtures(rows, others))

    def _predict_hybrids(self, hybrids: Any) -> Floats:
        with set_up():
            return self.inner.predict(encode_hybrids(self.form.encode, as_table(hybrids)))

    @property
    def bytes_per_pair(self) -> int:
        """In its hybrid rows, before and after encoding."""
        of_columns = self.background.rows.columns.dtype.itemsize * self.form.n_features
        return self._mixtures.n_hybrids * (of_columns + 8 * len(self.form.of_input))


build_game = MixedGame


class _Paired(NamedTuple):
    """A game that is solved pair by pair, the players that it reads, and the rows that it meets."""

    game: Game
    read: Ints
    others: Background


class _MixedSolver(Solver):
    def __init__(self, game: MixedGame, index: Index, order: int, n_rows: int) -> None:
        self._game, self._index, self._order, self._n_rows = game, index, order, n_rows
        self.subsets = self._subsets_of(game.read)

    def solve(self, rows: InputRows) -> Floats:
        game = self._game
        values = np.zeros((rows.shape[0], len(self.subsets), game.form.n_outputs))
        with set_up():  # the pairs take far longer, so the bar follows them
            plain, mixed = self._plain, game.parts[1]
            if plain is not None and len(plain.subsets):
                values[:, self._places(plain.subsets)] = plain.solve(rows.columns)
        if mixed is not None and len(mixed.read) >= self._order:
            firsts, kinds = distinct_rows(rows.table, game.inputs_of(mixed.read))
            weights = mixed.others.weights[:, None]
            shape = len(firsts), len(weights), game.form.n_outputs
            own = self._by_pairs(mixed, rows[firsts], np.broadcast_to(weights, shape))
            values[:, self._places(self._subsets_of(mixed.read))] += own[kinds]
        return values

    def solve_weighted(self, rows: InputRows, pair_weights: Floats) -> Floats:
        game = self._game
        return self._by_pairs(_Paired(game.inner, game.read, game.background), rows, pair_weights)

    @cached_property
    def _plain(self) -> Solver | None:
        plain = self._game.parts[0]
        return None if plain is None else plain.solver(self._index, self._order, self._n_rows)

    def _subsets_of(self, players: Ints) -> Ints:
        return players[all_subsets(len(players), self._order)]

    def _places(self, subsets: Ints) -> Ints:
        return find_subsets(self.subsets, subsets, self._game.n_players)

    def _by_pairs(self, paired: _Paired, rows: InputRows, pair_weights: Floats) -> Floats:
        """(rows, subsets of those whom it reads, outputs)."""
        game, (n_rows, n_others, n_outputs) = self._game, pair_weights.shape
        values = np.zeros((n_rows, math.comb(len(paired.read), self._order), n_outputs))
        # The user's code costs much for each call, while clauses are fastest in the cache.
        by_time = int(budgets.STEP_NANOSECONDS / 8 / game.costs_of(paired.game).pair)
        in_step = min(
            max(_FEWEST_PAIRS_IN_A_STEP, by_time), budgets.TASK_BYTES // max(1, values[:1].nbytes)
        )
        in_call = budgets.TASK_BYTES // game.bytes_per_pair
        of_others = in_batches(n_others, min(in_call, in_step))

        def add(batch: Ints) -> None:
            for others in in_steps(of_others):
                pairs = game.with_mixtures(rows[batch], paired.others.rows[others])
                for own in in_steps(in_batches(len(batch), in_step // len(others))):
                    games = paired.game.pair_games(pairs.of_rows(own[0], own[-1] + 1))
                    found = games.values(self._index, self._order, paired.read)
                    found = found.reshape(n_outputs, len(own), len(others), -1)
                    weights = pair_weights[batch[own, None], others]
                    values[batch[own]] += np.einsum("knbs,nbk->nsk", found, weights)

        size = min(in_call // len(of_others[0]), -(-n_rows // n_threads()))
        batches = in_batches(n_rows, size) if values.size else []
        run_tasks(add, batches, [len(batch) for batch in batches])
        return values
