"""The true values of a scale that is not additive, such as a probability behind a sigmoid.

Its game is the mean over the background of the games of pairs of rows. A row takes the first way
that applies: a Fourier series for an additive score under a sigmoid, every coalition if few players
matter, and otherwise a sample of coalitions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shapquad.arrays import Ints, Matrix
from shapquad.coalitions.additive_scores import AdditiveScores, has_additive_score
from shapquad.coalitions.bent_pairs import Evaluator, Request
from shapquad.coalitions.controls import N_GROUPS
from shapquad.coalitions.enumerating import enumerate_rows, require_few_players, time_to_enumerate
from shapquad.coalitions.plans import Plan, plan_for_calls, plan_for_read_model
from shapquad.coalitions.rounds import sample_rows
from shapquad.coalitions.sampling import NOT_FINITE
from shapquad.coalitions.stopping import joined
from shapquad.core.bending import Bend, BentScale
from shapquad.core.chunks import Chunk
from shapquad.core.game import GameSpec, SubsetList
from shapquad.core.guard import Guard
from shapquad.core.pair_games import PairGames, RowPairs
from shapquad.core.scales import Arrange, Solution
from shapquad.core.subsets import all_subsets
from shapquad.core.threads import in_steps, set_up
from shapquad.indices import Index
from shapquad.lazy import cached_property
from shapquad.models.form import Form

_ALWAYS_EXACT = 3e7  # if no row of a model can take more nanoseconds, none is sampled
# The series takes time in the background's size, and beyond this sampling is ten times as fast.
_MOST_ROWS_FOR_SERIES = 5000

_Way = Callable[[Request], Solution]


class _AllSubsets(SubsetList):
    def __init__(self, read: Ints, order: int) -> None:
        self.subsets = read[all_subsets(len(read), order)]


class CoalitionScale(BentScale):
    """Under a bend any players can interact, and all orders of a call are solved together."""

    def __init__(
        self, form: Form, spec: GameSpec, guard: Guard, bend: Bend, relative_error: float
    ) -> None:
        super().__init__(form, spec, guard, bend)
        self._relative_error, self._read = relative_error, np.unique(spec.players)
        # The control's slopes, of which a head has one for each pair of a raw and a bent output.
        self.numbers_per_row = N_GROUPS * (2 + (1 if bend.head is None else bend.n_outputs))

    def count_subsets(self, order: int) -> int:
        return math.comb(len(self._read), order)

    def solver(self, index: Index, order: int, n_rows: int) -> SubsetList:
        return _AllSubsets(self._read, order)

    def _games(self, rows: Matrix, others: Ints) -> PairGames:
        return self.game.pair_games(RowPairs(rows, self.background.rows[others]))

    @property
    def _evaluator(self) -> Evaluator:
        game, width = self.game, 2 * self.spec.n_players + self.form.n_features
        given = self._games, self.starts, self.background.weights, self.bend
        return Evaluator(*given, game.pair_costs, width, game.calls_model)

    @cached_property
    def _plan(self) -> Plan:
        if self.game.calls_model:
            return plan_for_calls(self._evaluator)
        with set_up():
            return plan_for_read_model(self)

    @cached_property
    def _series(self) -> AdditiveScores | None:
        is_worth_it = self._relative_error == 0 or len(self.starts) <= _MOST_ROWS_FOR_SERIES
        if not (is_worth_it and has_additive_score(self) and len(self._read)):
            return None
        return AdditiveScores(self, self._read)

    def solve(
        self, chunk: Chunk, solvers: Sequence[SubsetList], index: Index, arrange: Arrange
    ) -> Solution:
        with set_up():
            ends = self.game.predict(chunk.encoded)
            self.check(chunk, ends)
            orders = tuple(solver.subsets.shape[1] for solver in solvers)
            wanted = index, orders, self._read, arrange
            request = Request(self._evaluator, chunk.encoded, ends, chunk.offset, chunk.y, *wanted)
            in_series, ways = np.zeros(len(ends), bool), list[tuple[_Way, Ints]]()
            if (series := self._series) is not None:
                in_series, effects = series.accept(request, _is_always_exact(request))
                ways.append((partial(series.solve, effects), np.flatnonzero(in_series)))
        ways.append((self._by_coalitions, np.flatnonzero(~in_series)))
        ways = [(way, rows) for way, rows in ways if len(rows)]
        steps = in_steps(ways, [len(rows) for _, rows in ways])
        solution = joined([(rows, way(request.of_rows(rows))) for way, rows in steps])
        if not all(np.isfinite(values).all() for values in solution.values):
            raise ValueError(NOT_FINITE)
        return solution

    def _by_coalitions(self, request: Request) -> Solution:
        if self._relative_error > 0 and not _is_always_exact(request):
            return sample_rows(request, self._plan, self._relative_error)
        require_few_players(request)
        return Solution(request.arrange(enumerate_rows(request)), 0.0, method="enumeration")


def _is_always_exact(request: Request) -> bool:
    return time_to_enumerate(request) <= _ALWAYS_EXACT
