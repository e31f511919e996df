"""Product-kernel models on the device, with or without a background."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.backends.cuda.launching import DeviceArray, upload
from shapquad.backends.cuda.products import Centres, add_outputs, add_values
from shapquad.backends.products.factors import KERNEL_CODES
from shapquad.backends.products.layout import Ladder
from shapquad.explainers.cuda import refusal
from shapquad.explainers.cuda.running import DeviceSolver, Step, run_steps
from shapquad.explainers.game import Background, Solver
from shapquad.explainers.products.kernels import KernelGame, ProductSolver, require_finite
from shapquad.explainers.products.ladders import FIRST_HEIGHT
from shapquad.explainers.products.query import Query
from shapquad.explainers.products.roster import Roster, as_dense
from shapquad.explainers.workers import Workers
from shapquad.indices import Index
from shapquad.memory import require_memory
from shapquad.models.products import ProductModel

# A launch cannot be interrupted, and a card with a display ends one that takes seconds.
FACTORS_PER_LAUNCH = 2**28


class DeviceKernelGame(KernelGame):
    """The CPU's game, with the centres and the background held on the device as dense arrays."""

    def __init__(
        self,
        model: ProductModel,
        roster: Roster,
        background: Background | None,
        tolerance: float | None,
        is_guarded: bool,
    ) -> None:
        if any(callable(term.kernel) for term in model.terms):
            raise refusal("a kernel that is a Python function")
        self._is_guarded, self._n_columns = is_guarded, model.n_features
        starts = np.append(roster.member_starts, len(roster.columns))
        players = upload(roster.columns, np.int64), upload(starts, np.int64)
        self._centres = [
            Centres(
                KERNEL_CODES[str(term.kernel)],
                _upload_dense(term.centres),
                upload(term.coefficients),
                upload(term.gamma),
                *players,
            )
            for term in model.terms
        ]
        self._n_centres = sum(len(term.coefficients) for term in model.terms)
        others = np.empty((0, model.n_features)) if background is None else background.rows
        self._others = _upload_dense(others)
        weights = np.ones(1) if background is None else background.weights
        self._weights = upload(np.repeat(weights[None, :, None], model.n_outputs, axis=2))
        super().__init__(model, roster, background, tolerance)

    def predict(self, rows: Matrix, workers: Workers) -> Floats:
        def steps(batch: slice) -> Iterator[Step]:
            return self._steps(add_outputs, batch, 1)

        sums = run_steps(steps, self._n_centres, rows, len(self._intercept), workers)
        return self._intercept + require_finite(sums)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        if order > 1:
            raise refusal("the interactions of kernel models")
        on_cpu = super().solver(index, order, n_rows)
        assert isinstance(on_cpu, ProductSolver)
        ladder = Ladder._make(map(upload, _whole_ladder(on_cpu.query)))
        n_others, n_targets = self._weights.shape[1], len(on_cpu.subsets) * len(self._intercept)

        def run(rows: Matrix, workers: Workers, pair_weights: Floats | None) -> Floats:
            def steps(batch: slice) -> Iterator[Step]:
                weights = self._weights if pair_weights is None else upload(pair_weights[batch])
                return self._steps(add_values, batch, n_others, self._others, weights, ladder)

            n_games = n_others * self._n_centres
            return require_finite(run_steps(steps, n_games, rows, n_targets, workers))

        return DeviceSolver(run, on_cpu, self.magnitude, self._is_guarded)

    def gradient(
        self, rows: Matrix, probabilities: Floats, workers: Workers
    ) -> tuple[Floats, Floats]:
        raise refusal("gradients, credit curves or rankings")

    def _steps(self, kernel: Any, batch: slice, n_others: int, *arguments: Any) -> Iterator[Step]:
        """Launches over runs of each term's games, of which a centre has `n_others`."""
        size = max(1, FACTORS_PER_LAUNCH // ((batch.stop - batch.start) * self._n_columns))
        for term in self._centres:
            n_games = n_others * len(term.points)
            for first in range(0, n_games, size):
                end = min(first + size, n_games)
                share = (end - first) / (n_others * self._n_centres)
                yield Step(kernel, (term, *arguments, first, end), share)


def _upload_dense(matrix: Matrix) -> DeviceArray:
    n_rows, n_columns = matrix.shape
    what = f"A dense copy of {n_rows:,} centres or background rows for the GPU"
    require_memory(8 * n_rows * n_columns, what, 'Use device="cpu", which keeps them sparse')
    return upload(as_dense(matrix), np.float64)


def _whole_ladder(query: Query) -> Ladder:
    """One that serves every game, since each player adds at most 1 to the spread A."""
    n_players = len(query.roster.members)
    return next(
        ladder
        for ladder in map(query.ladder, count(FIRST_HEIGHT, 3))
        if ladder.degrees[-1] >= n_players - 1
        or ladder.slopes[-1] * (n_players + 1) <= ladder.allowances[-1]
    )
