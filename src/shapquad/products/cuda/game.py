"""Product-kernel, log-linear and linear models on the device."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.cuda.launching import DeviceArray, upload
from shapquad.cuda.running import DeviceSolver, Step, refusal, run_steps
from shapquad.cuda.tying import tied
from shapquad.data.convert import as_dense
from shapquad.indices import Index
from shapquad.jit.vector_maths import LEAST_DECAY
from shapquad.memory import require_memory
from shapquad.models.products import LinearModel, LogLinearModel, ProductForm, ProductModel, Term
from shapquad.products import build as products
from shapquad.products.cuda.loops import Centres, add_linear_values, add_outputs, add_values
from shapquad.products.factors import KERNEL_CODES
from shapquad.products.game import ProductSolver, require_finite
from shapquad.products.ladders import FIRST_HEIGHT
from shapquad.products.layout import Ladder
from shapquad.products.query import Query
from shapquad.products.roster import Roster

# A launch cannot be interrupted, and a card with a display ends one that takes seconds.
FACTORS_PER_LAUNCH = 2**28


def build_game(form: ProductForm, spec: GameSpec) -> Game:
    if isinstance(form, ProductModel) and any(callable(term.kernel) for term in form.terms):
        raise refusal("a kernel that is a Python function")
    on_cpu, roster = products.build_game(form, spec), Roster(spec.players, spec.n_players)
    kind: Any = _LinearGame if isinstance(form, LinearModel) else _KernelGame
    return tied(lambda: kind(on_cpu, spec.is_guarded, form, roster, spec.background))


class _DeviceGame(Game):
    """Takes from the CPU's game all that does not depend on the rows."""

    def __init__(self, on_cpu: Game, is_guarded: bool) -> None:
        self._on_cpu, self._is_guarded = on_cpu, is_guarded
        self.name, self.base_value = on_cpu.name, on_cpu.base_value
        self.magnitude = on_cpu.magnitude
        self.longest_product, self.may_cancel = on_cpu.longest_product, on_cpu.may_cancel

    def count_subsets(self, order: int) -> int:
        return self._on_cpu.count_subsets(order)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        raise refusal("gradients, credit curves or rankings")


class _LinearGame(_DeviceGame):
    """The background's mean stands for it, unless each pair of rows has a weight of its own."""

    def __init__(
        self,
        on_cpu: Game,
        is_guarded: bool,
        model: LinearModel,
        roster: Roster,
        background: Background,
    ) -> None:
        super().__init__(on_cpu, is_guarded)
        self._weights, self._others = upload(model.weights), background.rows
        self._members = upload(roster.column_members[np.argsort(roster.columns)], np.int64)
        self._one_member = upload(np.zeros(model.n_features, np.int64))
        mean = background.rows.T @ background.weights
        self._mean = upload(mean[None]), upload(np.ones((1, 1, model.n_outputs)))

    def predict(self, rows: Matrix) -> Floats:
        return self.base_value + self._values(self._one_member, 1, rows, None)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        on_cpu = self._on_cpu.solver(index, order, n_rows)
        run = partial(self._values, self._members, len(on_cpu.subsets))
        return DeviceSolver(run, on_cpu, self.magnitude, self._is_guarded)

    def _values(
        self,
        members: DeviceArray,
        n_members: int,
        rows: Matrix,
        pair_weights: Floats | None,
    ) -> Floats:
        others = self._mean[0] if pair_weights is None else _upload_dense(self._others)

        def steps(batch: slice) -> list[Step]:
            weights = self._mean[1] if pair_weights is None else upload(pair_weights[batch])
            return [Step(add_linear_values, (self._weights, members, others, weights), 1.0)]

        n_targets = n_members * len(self.base_value)
        return require_finite(run_steps(steps, len(others), rows, n_targets))


class _KernelGame(_DeviceGame):
    """Holds the centres and the background on the device, as dense arrays."""

    def __init__(
        self,
        on_cpu: Game,
        is_guarded: bool,
        model: ProductModel | LogLinearModel,
        roster: Roster,
        background: Background | None,
    ) -> None:
        super().__init__(on_cpu, is_guarded)
        if isinstance(model, ProductModel):
            terms, self._intercept, self._most_log_scale = model.terms, model.intercept, 0.0
        else:
            terms = (_as_one_centre(model.exponent, float(self.magnitude[0])),)
            self._intercept, self._most_log_scale = np.zeros(1), -LEAST_DECAY
        self._n_columns = model.n_features
        starts = np.append(roster.member_starts, len(roster.columns))
        players = upload(roster.columns, np.int64), upload(starts, np.int64)
        self._centres = [
            Centres(
                KERNEL_CODES[str(term.kernel)],
                _upload_dense(term.centres),
                upload(term.coefficients),
                upload(np.full(len(term.coefficients), -term.log_scales)),
                upload(term.gamma),
                *players,
            )
            for term in terms
        ]
        self._n_centres = sum(len(term.coefficients) for term in terms)
        others = np.empty((0, model.n_features)) if background is None else background.rows
        self._others = _upload_dense(others)
        weights = np.ones(1) if background is None else background.weights
        self._weights = upload(np.repeat(weights[None, :, None], model.n_outputs, axis=2))

    def predict(self, rows: Matrix) -> Floats:
        def steps(batch: slice) -> Iterator[Step]:
            return self._steps(add_outputs, batch, 1)

        sums = run_steps(steps, self._n_centres, rows, len(self._intercept))
        return self._intercept + require_finite(sums)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        if order > 1:
            raise refusal("the interactions of kernel or log-linear models")
        on_cpu = self._on_cpu.solver(index, order, n_rows)
        assert isinstance(on_cpu, ProductSolver)
        ladder = Ladder._make(map(upload, _whole_ladder(on_cpu.query, self._most_log_scale)))
        n_others, n_targets = self._weights.shape[1], len(on_cpu.subsets) * len(self._intercept)

        def run(rows: Matrix, pair_weights: Floats | None) -> Floats:
            def steps(batch: slice) -> Iterator[Step]:
                weights = self._weights if pair_weights is None else upload(pair_weights[batch])
                return self._steps(add_values, batch, n_others, self._others, weights, ladder)

            n_games = n_others * self._n_centres
            return require_finite(run_steps(steps, n_games, rows, n_targets))

        return DeviceSolver(run, on_cpu, self.magnitude, self._is_guarded)

    def _steps(self, kernel: Any, batch: slice, n_others: int, *arguments: Any) -> Iterator[Step]:
        """Launches over runs of each term's games, of which a centre has `n_others`."""
        size = max(1, FACTORS_PER_LAUNCH // ((batch.stop - batch.start) * self._n_columns))
        for term in self._centres:
            n_games = n_others * len(term.points)
            for first in range(0, n_games, size):
                end = min(first + size, n_games)
                share = (end - first) / (n_others * self._n_centres)
                yield Step(kernel, (term, *arguments, first, end), share)


def _as_one_centre(exponent: LinearModel, unit: float) -> Term:
    """exp(exponent), with its products measured in the `unit` that the error bound refers to."""
    origin, log_scale = np.zeros((1, exponent.n_features)), exponent.intercept - np.log(unit)
    return Term(origin, np.full((1, 1), unit), "log-linear", exponent.weights[:, 0], log_scale)


def _upload_dense(matrix: Matrix) -> DeviceArray:
    n_rows, n_columns = matrix.shape
    what = f"A dense copy of {n_rows:,} centres or background rows for the GPU"
    require_memory(8 * n_rows * n_columns, what, 'Use device="cpu", which keeps them sparse')
    return upload(as_dense(matrix), np.float64)


def _whole_ladder(query: Query, most_log_scale: float) -> Ladder:
    """One that serves every game, since each player adds at most 1 to the spread A."""
    n_players = len(query.roster.members)
    return next(
        ladder
        for ladder in map(query.ladder, count(FIRST_HEIGHT, 3))
        if ladder.degrees[-1] >= n_players - 1
        or ladder.slopes[-1] * (n_players + 1) + most_log_scale <= ladder.allowances[-1]
    )
