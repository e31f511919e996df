"""Hands the function of `estimate` to the enumerator and the sampler."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.coalitions.bent_pairs import Evaluator, Request
from shapquad.coalitions.enumerating import calls_to_enumerate, enumerate_rows
from shapquad.coalitions.plans import plan_for_calls
from shapquad.coalitions.rounds import sample_rows
from shapquad.core.bending import Bend
from shapquad.core.pair_games import PairCosts, PairGames
from shapquad.core.scales import Solution
from shapquad.data import Table
from shapquad.data.hybrids import Hybrids
from shapquad.indices import Index
from shapquad.mixing.calling import CalledPairGames
from shapquad.models.mixed import InputRows

_COSTS = PairCosts(*[1000.0] * 3)  # those of a fast model. They set only the size of batches.


@dataclass(frozen=True, eq=False)
class CalledFunction:
    """A function against a background, whose rows have these weights and the outputs `starts`."""

    hybrids: Hybrids
    weights: Floats
    starts: Floats
    predict: Callable[[Any], Floats]
    batch_size: int | None

    def solve(
        self,
        table: Table,
        positions: Ints,
        ends: Floats,
        players: Ints,
        index: Index,
        n_calls: int,
        seed: int,
    ) -> Solution:
        """The values of these players, for the rows of the hybrids at these positions."""

        def games(rows: InputRows, others: Ints) -> PairGames:
            own, donors = np.repeat(rows.columns, len(others)), np.tile(others, len(rows.columns))
            pairs = positions[own], donors, players
            given = self.hybrids, *pairs, self.hybrids.matters(*pairs), self.starts[donors]
            return CalledPairGames(*given, ends[own], self.predict, self.batch_size)

        read, bend = np.arange(len(players)), Bend(None, None, ends.shape[1])
        evaluator = Evaluator(games, self.starts, self.weights, bend, _COSTS, 2 * len(read), True)
        rows = InputRows(table, np.arange(len(ends)))
        request = Request(evaluator, rows, ends, None, None, index, (1,), read, list)
        if calls_to_enumerate(np.full(len(self.weights), len(read))) <= n_calls:
            return Solution(enumerate_rows(request), 0.0)
        return sample_rows(request, plan_for_calls(evaluator, n_calls), 0.0, seed)
