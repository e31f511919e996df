"""The path-dependent and the interventional game on trees."""

from dataclasses import replace
from functools import partial

import numpy as np

from shapquad.arrays import Floats, FloatType, Ints, Matrix
from shapquad.core.game import Background, Game, Solver
from shapquad.core.pair_games import PairGames, RowPairs
from shapquad.indices import Banzhaf, Index
from shapquad.jit.compiling import compiled
from shapquad.jit.vectors import doubles_per_register, lanes_of, load, select, splat, store
from shapquad.lazy import RecentlyUsed, cached_property
from shapquad.trees import forks, mixed_forks
from shapquad.trees.flatten import Splits
from shapquad.trees.forest import Forest
from shapquad.trees.plan import MOST_STACK_BYTES, plan_stages, walk_stages
from shapquad.trees.route import Bits
from shapquad.trees.stages import (
    FEW_LANES,
    MANY_LANES,
    Branches,
    Problem,
    RoutedRows,
    Stage,
    run_stages,
)
from shapquad.trees.walk_stages import GradientStage

_PREDICT_LANES = 4 * doubles_per_register()  # more would not fit in the registers


class ForestGame(Game):
    """The path-dependent game or, with a background, the interventional one."""

    weighs_pairs = has_clauses = True

    def __init__(
        self, forest: Forest, background: Background | None, base_value: Floats | None = None
    ) -> None:
        """A `base_value` that is known already spares taking the background through the trees."""
        self.forest, self._background, self.magnitude = forest, background, forest.magnitude
        self.name = "path-dependent" if background is None else "interventional"
        self.longest_product, self.pair_costs = forest.most_players, forks.pair_costs(forest)
        self._differentiating = RecentlyUsed[bool, list[Stage]](2)
        if base_value is None and background is not None:
            base_value = background.weights @ self.predict(background.rows)
        self.base_value = forest.mean if base_value is None else base_value

    def predict(self, rows: Matrix) -> Floats:
        forest = self.forest
        leaves = run_stages(self._predicting, rows, forest.n_outputs, _PREDICT_LANES)
        return forest.constant + leaves

    def pair_games(self, pairs: RowPairs) -> PairGames:
        if pairs.mixtures is None:
            return forks.pair_games(self.forest, pairs.rows, pairs.others)
        return mixed_forks.pair_games(self.forest, pairs.mixtures)

    def count_subsets(self, order: int) -> int:
        return len(self.forest.subsets(order))

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        problem = self._problem(index, order, n_rows)
        is_deep = self.forest.stack_bytes(MANY_LANES) > MOST_STACK_BYTES
        if self._background is not None and order == 1:
            problem = replace(problem, lanes=MANY_LANES, walks_pairs=True)
        elif max(n_rows, problem.n_background) > 2 * FEW_LANES and not is_deep:
            problem = replace(problem, lanes=MANY_LANES, dtype=self.forest.float_type(index, order))
        return _TreeSolver(problem, n_rows)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        forest, used = self.forest, self.forest.subsets(1)[:, 0]
        n_targets = (len(used) + 1) * forest.n_outputs
        # The index only sizes the scratch and the costs here, and Banzhaf has a single node.
        problem = self._problem(Banzhaf(), 1, len(rows))
        builders = partial(walk_stages, problem, forest.roots, GradientStage)
        stages = self._differentiating.get(problem.is_mirrored, lambda: [b() for b in builders()])
        sums = run_stages(stages, rows, n_targets, FEW_LANES, probabilities)
        sums = sums.reshape(len(rows), len(used) + 1, forest.n_outputs)
        gradient = np.zeros((len(rows), forest.n_players, forest.n_outputs))
        gradient[:, used] = sums[:, :-1]
        return forest.constant + sums[:, -1, ::-1], gradient

    @cached_property
    def _predicting(self) -> list[Stage]:
        problem = Problem(self.forest, None, Banzhaf(), 1, _PREDICT_LANES)
        return [build() for build in walk_stages(problem, self.forest.roots, _PredictStage)]

    def _problem(self, index: Index, order: int, n_rows: int) -> Problem:
        problem = Problem(self.forest, self._background, index, order, FEW_LANES)
        return replace(problem, is_mirrored=problem.n_background > n_rows)


class _TreeSolver(Solver):
    def __init__(self, problem: Problem, n_rows: int) -> None:
        self._problem, self._n_rows = problem, n_rows
        self.subsets = problem.forest.subsets(problem.order)
        self._plans: dict[tuple[FloatType, bool], list[Stage]] = {}

    def solve(self, rows: Matrix) -> Floats:
        problem = self._problem
        return problem.forest.solve_accurately(partial(self._run, rows, None), problem.dtype)

    def solve_weighted(self, rows: Matrix, pair_weights: Floats) -> Floats:
        return self._run(rows, pair_weights, np.float64)

    def count_kept_bytes(self) -> float:
        stages = [stage for plan in list(self._plans.values()) for stage in plan]
        return sum(stage.prepared_bytes for stage in stages if stage.is_kept)

    def _run(self, rows: Matrix, pair_weights: Floats | None, dtype: FloatType) -> Floats:
        shape = (len(rows), len(self.subsets), self._problem.forest.n_outputs)
        # Tables sum over the background before the rows arrive, so they cannot weigh pairs.
        stages = self.stages(dtype, allow_tables=pair_weights is None)
        sums = run_stages(stages, rows, shape[1] * shape[2], self._problem.lanes, pair_weights)
        return sums.reshape(shape)

    def stages(self, dtype: FloatType | None = None, allow_tables: bool = True) -> list[Stage]:
        dtype = dtype or self._problem.dtype
        if (key := (dtype, allow_tables)) not in self._plans:
            problem = replace(self._problem, dtype=dtype)
            self._plans[key] = plan_stages(problem, self._n_rows, allow_tables)
        return self._plans[key]


class _PredictStage(Stage):
    def run(self, rows: RoutedRows, prepared: None) -> None:
        reached = np.empty((2, self.pieces.n_levels), np.int64)
        _add_leaves(self.pieces.splits, self.branches, rows.bits, reached, rows.out)


@compiled
def _add_leaves(splits: Splits, branches: Branches, bits: Bits, reached: Ints, out: Floats) -> None:
    """Add the leaves that rows reach to `out[block, output]`. `reached` is (2, levels) scratch."""
    lanes = lanes_of(bits)
    reached[0, 0] = -1
    for block in range(len(bits)):
        total = splat(0.0, lanes)
        for position in range(len(splits)):
            split, branch = splits[position], branches[position]
            here = reached[split.is_right, split.depth]
            left = here & (np.int64(bits[block, branch.bit]) ^ -np.int64(branch.left_if_clear))
            reached[0, split.depth + 1], reached[1, split.depth + 1] = left, here ^ left
            leaves = select(here, splat(split.right_value, lanes), 0.0)
            total += select(left, split.left_value, leaves)
            if position + 1 == len(splits) or splits[position + 1].output != split.output:
                at = (block * out.shape[1] + split.output) * lanes
                store(out, at, load(out, at, lanes) + total)
                total = splat(0.0, lanes)
