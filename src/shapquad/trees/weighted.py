"""Interventional values with a weight for each pair of an explained row and a background row.

If the weights are a sum of a few products, of a number for the row and one for the background row,
each product is one weighting of the background, and tables take time in rows plus background rows.
Otherwise each row has a weighting of its own. The pair walk takes the pieces where it is cheaper.
"""

from __future__ import annotations

import copy
from functools import partial

import numpy as np

from shapquad.arrays import Floats, Matrix, in_batches, runs_within
from shapquad.budgets import CHUNK_BYTES, KEPT_BYTES, TASK_BYTES
from shapquad.core.game import Background
from shapquad.core.threads import in_steps, run_on_rows, split_rows
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_zeros
from shapquad.trees.costs import PAIR_WALK_SET_UP, walk_costs
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.forest import Forest, cheapest_cut
from shapquad.trees.game import ForestGame
from shapquad.trees.pairs import PairStage
from shapquad.trees.plan import walk_stages
from shapquad.trees.stages import MANY_LANES, Problem, Stage, run_stages
from shapquad.trees.weighted_tables import LANES, ROWS_AT_ONCE, WeightedTables

# Nanoseconds for LANES weightings, as in `costs`.
_COUNT_PER_OTHER = 1.0  # per piece and background row
_PER_PATTERN = 3.0  # per piece and pattern, to clear and to scan its histogram
_PER_LINE = 0.6  # per addition of LANES numbers
_SHARE_OF_PATTERNS_SEEN = 0.5  # since many patterns contradict themselves or are rare
_COST_OF_WEIGHING = 1.5  # the pair walk's measured time here, as a multiple of `walk_costs`
# For up to this many terms and at least this many rows, the ordinary tables beat mostly idle lanes.
_FEW_TERMS, _MANY_ROWS = 2, 2000


class WeightedSolver:
    """Order 1, for the forest's `subsets(1)` and about `n_rows` rows in a call.

    It is planned for `solve_products` with `n_terms` terms or, if that is 0, for `solve_weighted`.
    """

    def __init__(
        self, forest: Forest, background: Background, index: Index, n_rows: int, n_terms: int
    ) -> None:
        # A stage has the pieces of one output, so its targets need no axis for the others.
        of_one_output = copy.copy(forest)
        of_one_output.n_outputs = 1
        problem = Problem(of_one_output, background, index, 1, MANY_LANES, walks_pairs=True)
        self._problem = problem
        splits, self._shape = forest.splits, (len(forest.subsets(1)), forest.n_outputs)
        n_together, n_weightings = (n_rows, n_terms) if n_terms else (min(n_rows, LANES), n_rows)
        tables = -(-n_weightings // LANES) * _table_costs(splits, n_together, problem.n_background)
        walks = (n_rows + PAIR_WALK_SET_UP) * _COST_OF_WEIGHING * walk_costs(problem, splits)
        row_costs, is_table = np.minimum(tables, walks) / n_rows, tables < walks
        roots = np.flatnonzero(cheapest_cut(splits, row_costs.copy()))
        tabulated, walked = roots[is_table[roots]], roots[~is_table[roots]]
        self._costs = [row_costs[tabulated].sum(), row_costs[walked].sum()]  # of tables, of walks
        self._tables: list[list[WeightedTables]] = [[] for _ in range(forest.n_outputs)]
        self._walks: list[list[Stage]] = []
        kept_bytes = 0.0
        for output, stages in enumerate(self._tables):
            own = walked[splits["output"][walked] == output]
            self._walks.append([b() for b in walk_stages(problem, own, PairStage, row_costs[own])])
            for stage in self._walks[-1]:
                stage.pieces.splits["output"] = 0
            own = tabulated[splits["output"][tabulated] == output]
            histogram_bytes = 8 * LANES * 2.0 ** splits["n_bits"][own]
            for run in (own[run] for run in runs_within(histogram_bytes, TASK_BYTES / 2)):
                stages.append(WeightedTables(problem, run, row_costs[run].sum()))
                kept_bytes += len(stages[-1].conditions) * problem.n_background / 8
                stages[-1].keeps_background = kept_bytes <= KEPT_BYTES

    def solve_weighted(self, rows: Matrix, pair_weights: Floats) -> Floats:
        """As `Solver.solve_weighted`."""
        values = np.zeros((len(rows), *self._shape))

        def look_up(output: int, group: slice) -> None:
            weights = pair_weights[group, :, output].T
            identity = np.eye(weights.shape[1])
            values[group, :, output] = self._look_up(rows[group], identity, weights, output)

        groups = split_rows(len(rows), LANES, LANES)
        for output in in_steps(range(self._shape[1])):
            for is_walked in in_steps([False, True], self._costs):
                if is_walked:
                    values[:, :, output] += self._walk(rows, pair_weights[:, :, output], output)
                elif self._tables[output]:
                    run_on_rows(partial(look_up, output), groups)
        return values

    def solve_products(
        self, rows: Matrix, of_rows: Floats, of_others: Floats, output: int
    ) -> Floats:
        """(rows, subsets) for one output, with the weights `of_rows @ of_others.T`."""
        values, n_terms = np.zeros((len(rows), self._shape[0])), of_rows.shape[1]
        is_plain = self._shape[1] == 1 and self._costs[0] > self._costs[1]
        if is_plain and n_terms <= _FEW_TERMS and len(rows) >= _MANY_ROWS:
            for term in in_steps(range(n_terms)):
                values += of_rows[:, [term]] * self._solve_plainly(rows, of_others[:, term].copy())
            return values
        for is_walked in in_steps([False, True], self._costs):
            if not is_walked:
                for first in in_steps(range(0, n_terms, LANES)):
                    terms = np.s_[:, first : first + LANES]
                    values += self._look_up(rows, of_rows[terms], of_others[terms], output)
            elif self._walks[output]:
                at_once = 2 * CHUNK_BYTES // of_others[:, 0].nbytes
                for own in in_steps(in_batches(len(rows), at_once)):
                    values[own] += self._walk(rows[own], of_rows[own] @ of_others.T, output)
        return values

    def _look_up(self, rows: Matrix, of_rows: Floats, of_others: Floats, output: int) -> Floats:
        per_row, weights = aligned_zeros(len(rows), LANES), aligned_zeros(len(of_others), LANES)
        per_row[:, : of_rows.shape[1]], weights[:, : of_rows.shape[1]] = of_rows, of_others
        stages = [stage.under(weights) for stage in self._tables[output]]
        return run_stages(stages, rows, self._shape[0], MANY_LANES, per_row)

    def _walk(self, rows: Matrix, pair_weights: Floats, output: int) -> Floats:
        stages = self._walks[output]
        return run_stages(stages, rows, self._shape[0], MANY_LANES, pair_weights[..., None])

    def _solve_plainly(self, rows: Matrix, weights: Floats) -> Floats:
        """A tree game's values are linear in the background's weights, which may have any sign."""
        forest, background = self._problem.forest, self._problem.background
        assert background is not None
        game = ForestGame(forest, Background(background.rows, weights), forest.mean)
        return game.solver(self._problem.index, 1, len(rows)).solve(rows)[:, :, 0]


def _table_costs(splits: Splits, n_rows: int, n_others: int) -> Floats:
    """The cost of LANES weightings, for the piece at each split."""
    n_bits, n_ranks = splits["n_bits"].astype(np.int64), splits["most_players"].clip(0, MOST_BITS)
    n_patterns, n_runs = 1 << n_bits, -(-n_rows // ROWS_AT_ONCE)
    seen = _SHARE_OF_PATTERNS_SEEN * n_patterns
    # A leaf gathers the background's patterns, sums over subsets, and credits the rows' patterns.
    per_leaf = np.minimum(seen, n_others) + (1.5 * n_ranks + 4) * (1 << n_ranks)
    per_leaf += 2 * n_ranks * np.minimum(seen, n_rows / n_runs)
    per_row = 2 + 2 * np.minimum(n_bits, splits["n_players"] - 1 + splits["size"])
    lines = n_runs * (splits["size"] + 1) * per_leaf + n_rows * per_row
    costs = _COUNT_PER_OTHER * n_others + _PER_PATTERN * n_runs * n_patterns + _PER_LINE * lines
    return np.where(n_bits <= MOST_BITS, costs, np.inf)
