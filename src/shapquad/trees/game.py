"""The path-dependent and the interventional game on trees."""

from __future__ import annotations

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.core.game import Background, Game, Solver
from shapquad.indices import Banzhaf, Index
from shapquad.jit.vectors import doubles_per_register
from shapquad.lazy import cached_property
from shapquad.models.trees import TreeEnsemble
from shapquad.trees import pairs
from shapquad.trees.forest import Forest
from shapquad.trees.planning import MOST_STACK_BYTES, plan, walk_stages
from shapquad.trees.stages import Job, Stage, run_stages
from shapquad.trees.walking import GradientStage, PredictStage

_FEW_LANES = 8  # the narrowest mask
# Four registers hide each step's scalar work, and with more the step's vectors no longer fit.
_MANY_LANES = 4 * doubles_per_register()


class ForestGame(Game):
    """The path-dependent game or, with a background, the interventional one."""

    def __init__(
        self,
        forest: Forest,
        background: Background | None,
        base_value: Floats | None = None,
    ) -> None:
        """A `base_value` that is known already spares taking the background through the trees."""
        self._forest, self._background, self.magnitude = forest, background, forest.magnitude
        self.name = "path-dependent" if background is None else "interventional"
        self.longest_product = forest.most_players
        if base_value is None and background is not None:
            base_value = background.weights @ self.predict(background.rows)
        self.base_value = forest.mean if base_value is None else base_value

    def predict(self, rows: Matrix) -> Floats:
        forest = self._forest
        leaves = run_stages(self._predicting, rows, forest.n_outputs, _MANY_LANES)
        return forest.constant + leaves

    def subsets(self, order: int) -> Ints:
        """Those that a solver of this order lists."""
        return self._forest.subsets(order)

    def count_subsets(self, order: int) -> int:
        return len(self.subsets(order))

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        is_deep = self._forest.stack_bytes(_MANY_LANES) > MOST_STACK_BYTES
        lanes = _FEW_LANES if n_rows <= _FEW_LANES or is_deep else _MANY_LANES
        if self._background is not None and order == 1:
            lanes = pairs.LANES
        return _TreeSolver(Job(self._forest, self._background, index, order, lanes), n_rows)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        forest, used = self._forest, self._forest.subsets(1)[:, 0]
        n_targets = (len(used) + 1) * forest.n_outputs
        sums = run_stages(self._differentiating, rows, n_targets, _FEW_LANES, probabilities)
        sums = sums.reshape(len(rows), len(used) + 1, forest.n_outputs)
        gradient = np.zeros((len(rows), forest.n_players, forest.n_outputs))
        gradient[:, used] = sums[:, :-1]
        return forest.constant + sums[:, -1, ::-1], gradient

    @cached_property
    def _predicting(self) -> list[Stage]:
        job = Job(self._forest, None, Banzhaf(), 1, _MANY_LANES)
        return [build() for build in walk_stages(job, self._forest.roots, PredictStage)]

    @cached_property
    def _differentiating(self) -> list[Stage]:
        # Banzhaf's single node, of weight 1, is the one that the probabilities replace.
        job = Job(self._forest, self._background, Banzhaf(), 1, _FEW_LANES)
        return [build() for build in walk_stages(job, self._forest.roots, GradientStage)]


class TreeGame(ForestGame):
    """The game on all of an ensemble's outputs at once."""

    def __init__(
        self,
        trees: TreeEnsemble,
        players: Ints,
        n_players: int,
        background: Background | None,
    ) -> None:
        super().__init__(Forest(trees, players, n_players), background)


class _TreeSolver(Solver):
    def __init__(self, job: Job, n_rows: int) -> None:
        self._job, self._n_rows = job, n_rows
        self.subsets = job.forest.subsets(job.order)
        self._plans: dict[bool, list[Stage]] = {}

    def solve(self, rows: Matrix, pair_weights: Floats | None = None) -> Floats:
        shape = (len(rows), len(self.subsets), self._job.forest.n_outputs)
        # Tables sum over the background before the rows arrive, so they cannot weigh pairs.
        stages = self.stages(allow_tables=pair_weights is None)
        sums = run_stages(stages, rows, shape[1] * shape[2], self._job.lanes, pair_weights)
        return sums.reshape(shape)

    def stages(self, allow_tables: bool = True) -> list[Stage]:
        if allow_tables not in self._plans:
            self._plans[allow_tables] = plan(self._job, self._n_rows, allow_tables)
        return self._plans[allow_tables]
