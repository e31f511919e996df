"""shap's values for a probability or a loss, which only `TreeExplainer` gives.

Between an explained row and a background row, the response moves by some slope times the move of
the raw output. Scaling that pair's raw values by the slope makes them add up to the response's
move. The result adds up exactly, but it is not the response's own Shapley value.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints
from shapquad.compat.slopes import POINT_COUNTS, Factorisation, factorise_slopes, pair_slopes
from shapquad.core.bending import BentScale
from shapquad.core.chunks import Chunk
from shapquad.core.game import Solver, size_class
from shapquad.core.scales import Arrange, Solution
from shapquad.core.threads import in_steps, run_tasks, set_up
from shapquad.indices import Index
from shapquad.lazy import RecentlyUsed, load

_FEWEST_PAIRS_FOR_TABLES = 5_000  # fewer are walked in about the time that it takes to plan tables
_FEWEST_PAIRS_PER_PART = 100  # each part of the products, such as two classes, has a set-up too
_FEWEST_OTHERS_FOR_TABLES = 500  # where each row has weights of its own, and so tables of its own
_ROWS_AT_ONCE = 8  # or a multiple, as the tables take them


class RescaledScale(BentScale):
    """Needs a model that is a link of one sum, and a game whose solver has `solve_weighted`."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        assert self.bend.response is not None
        if not self.bend.response.mixes:
            self.numbers_per_row = POINT_COUNTS[-2]  # the coefficients of a usual series
        # Only one is kept, as each may take all the memory that is set aside for solvers.
        self._solvers = RecentlyUsed[tuple[Index, int, int], Any](1)

    def solve(
        self, chunk: Chunk, solvers: Sequence[Solver], index: Index, arrange: Arrange
    ) -> Solution:
        [solver], response = solvers, self.bend.response
        assert response is not None
        with set_up():
            ends = self.game.predict(chunk.encoded)
            self.check(chunk, ends)
            # Under a response that mixes, each output weighs a row's pairs in a way of its own.
            n_weightings = len(ends) * (self.bend.n_outputs if response.mixes else 1)
            n_pairs, slopes = n_weightings * len(self.starts), None
            has_splits = hasattr(self.game, "forest") and len(solver.subsets) > 0
            if has_splits and n_pairs >= _FEWEST_PAIRS_FOR_TABLES:
                slopes = factorise_slopes(response, self.starts, ends, chunk.offset, chunk.y)
                if slopes is not None and n_pairs < _FEWEST_PAIRS_PER_PART * len(slopes.parts):
                    slopes = None
                if slopes is not None:
                    solver = self._weighted_solver(index, len(ends), slopes.n_terms)
                elif len(self.starts) >= _FEWEST_OTHERS_FOR_TABLES:
                    solver = self._weighted_solver(index, n_weightings, 0)
        values = np.zeros((len(ends), len(solvers[0].subsets), self.bend.n_outputs))
        if slopes is None:
            self._pair_by_pair(chunk, ends, n_weightings, solver, values)
        else:
            self._by_products(chunk, slopes, solver, values)
        return Solution(arrange([values]), None, method="rescaling")

    def _weighted_solver(self, index: Index, n_rows: int, n_terms: int) -> Any:
        """A faster solver than the game's own, for a game that is one plain forest."""
        game: Any = self.game
        build = load("shapquad.trees.weighted").WeightedSolver
        key = index, size_class(n_rows), n_terms
        return self._solvers.get(key, partial(build, game.forest, self.background, *key))

    def _by_products(
        self, chunk: Chunk, slopes: Factorisation, solver: Any, values: Floats
    ) -> None:
        for make_part in in_steps(slopes.parts):
            of_rows, of_others, output, rival = make_part()
            of_others *= self.background.weights[:, None]
            solve = partial(solver.solve_products, chunk.encoded, of_rows, of_others)
            if rival is None:
                values[:, :, output] += solve(output)
            else:
                of_output, of_rival = map(solve, in_steps([output, rival]))
                values[:, :, output] += of_output - of_rival
                values[:, :, rival] -= of_output - of_rival

    def _pair_by_pair(
        self, chunk: Chunk, ends: Floats, n_weightings: int, solver: Solver, values: Floats
    ) -> None:
        """Each row is solved once for each of its weightings."""
        assert self.bend.response is not None
        n_others, n_raw = self.starts.shape
        step = max(1, budgets.CHUNK_BYTES // (8 * n_raw * (n_others + values.shape[1])))
        step = step - step % _ROWS_AT_ONCE or min(_ROWS_AT_ONCE, 4 * step)
        for first in in_steps(range(0, n_weightings, step)):
            taken = np.arange(first, min(first + step, n_weightings))
            rows, outputs = np.divmod(taken, n_weightings // len(ends))
            weights = self._pair_weights(chunk, ends, rows, outputs)
            own = solver.solve_weighted(chunk.encoded[rows], weights)
            if self.bend.response.mixes:
                values[rows, :, outputs] = own.sum(axis=2)
            else:
                values[rows] = own

    def _pair_weights(self, chunk: Chunk, ends: Floats, rows: Ints, outputs: Ints) -> Floats:
        """(rows, background, k), made in parts whose temporary arrays stay in the cache."""
        response = self.bend.response
        assert response is not None
        weights = np.empty((len(rows), *self.starts.shape))
        step = max(1, budgets.CACHE_BYTES // (4 * weights[:, 0].nbytes))
        offset = 0.0 if chunk.offset is None else chunk.offset[rows, None]
        end, y = ends[rows, None] + offset, None if chunk.y is None else chunk.y[rows]

        def fill(first: int) -> None:
            others = slice(first, first + step)
            start = self.starts[None, others] + offset
            slopes = pair_slopes(response, start, end, y, outputs[:, None, None])
            np.multiply(slopes, self.background.weights[others, None], out=weights[:, others])

        run_tasks(fill, range(0, len(self.starts), step))
        return weights
