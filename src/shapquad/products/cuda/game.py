"""Product-kernel, log-linear and linear models on the device."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Matrix
from shapquad.core.game import Background, Game, GameSpec, Solver
from shapquad.cuda.game import DeviceGame, Solve, refusal
from shapquad.cuda.launching import DeviceArray, upload
from shapquad.cuda.running import Step, run_steps
from shapquad.data.convert import as_dense
from shapquad.data.device import on_card
from shapquad.indices import Index
from shapquad.jit.vector_maths import LEAST_DECAY
from shapquad.memory import require_memory
from shapquad.models.products import (
    LinearModel,
    LogLinearModel,
    ProductForm,
    ProductModel,
    ProjectionModel,
    Term,
)
from shapquad.products import game as cpu
from shapquad.products.cuda.loops import DeviceTerm, add_linear_values, add_outputs, add_values
from shapquad.products.factors import KERNEL_CODES
from shapquad.products.node_counts import RuleSequence
from shapquad.products.spec import ActivePlayers
from shapquad.products.term_sum import ProductSolver, require_finite

# A card with a display ends a launch after two seconds, and at about 600 operations a factor, this
# takes under half a second at a laptop's 0.1 teraflops in float64.
FACTORS_PER_LAUNCH = 2**26


def build_game(form: ProductForm, spec: GameSpec) -> Game:
    if isinstance(form, ProductModel) and any(callable(term.kernel) for term in form.terms):
        raise refusal("a kernel that is a Python function")
    if isinstance(form, ProjectionModel):
        raise refusal("polynomial kernels or random Fourier features")
    kind: Any = _DeviceLinearGame if isinstance(form, LinearModel) else _DeviceKernelGame
    game = kind(cpu.build_game(form, spec), spec.is_guarded)
    with on_card(game.card):
        game.upload_model(form, ActivePlayers(spec.players, spec.n_players), spec.background)
    return game


class _DeviceLinearGame(DeviceGame):
    """Needs only the background's mean."""

    def upload_model(
        self, model: LinearModel, players: ActivePlayers, background: Background
    ) -> None:
        self._weights = upload(model.weights)
        self._players = upload(players.of_column[np.argsort(players.columns)], np.int64)
        self._one_player = upload(np.zeros(model.n_features, np.int64))
        self._mean = upload(background.rows.T @ background.weights)

    def predict_on_card(self, rows: Matrix) -> Floats:
        return self.base_value + self._values(self._one_player, 1, rows)

    def prepare_on_card(self, on_cpu: Solver, index: Index, order: int, n_rows: int) -> Solve:
        return partial(self._values, self._players, len(on_cpu.subsets))

    def _values(self, players: DeviceArray, n_players: int, rows: Matrix) -> Floats:
        step = Step(add_linear_values, (self._weights, players, self._mean), 1.0)
        n_targets = n_players * len(self.base_value)
        return require_finite(run_steps(lambda _: [step], 1, rows, n_targets))


class _DeviceKernelGame(DeviceGame):
    """Holds the centres and the background on the device, as dense arrays."""

    def upload_model(
        self,
        model: ProductModel | LogLinearModel,
        players: ActivePlayers,
        background: Background | None,
    ) -> None:
        if isinstance(model, ProductModel):
            terms, self._intercept, self._most_log_scale = model.terms, model.intercept, 0.0
        else:
            terms = (_as_one_centre(model.exponent, float(self.magnitude[0])),)
            self._intercept, self._most_log_scale = np.zeros(1), -LEAST_DECAY
        self._n_columns = model.n_features
        starts = np.append(players.starts, len(players.columns))
        by_player = upload(players.columns, np.int64), upload(starts, np.int64)
        self._terms = [
            DeviceTerm(
                KERNEL_CODES[str(term.kernel)],
                _upload_dense(term.centres),
                upload(term.coefficients),
                upload(np.full(len(term.coefficients), -term.log_scales)),
                upload(term.gamma),
                *by_player,
            )
            for term in terms
        ]
        self._n_centres = sum(len(term.coefficients) for term in terms)
        others = np.empty((0, model.n_features)) if background is None else background.rows
        self._others = _upload_dense(others)
        self._weights = upload(np.ones(1) if background is None else background.weights)

    def predict_on_card(self, rows: Matrix) -> Floats:
        def steps(batch_rows: int) -> Iterator[Step]:
            return self._steps(add_outputs, batch_rows, 1)

        sums = run_steps(steps, self._n_centres, rows, len(self._intercept))
        return self._intercept + require_finite(sums)

    def prepare_on_card(self, on_cpu: Solver, index: Index, order: int, n_rows: int) -> Solve:
        if order > 1:
            raise refusal("the interactions of kernel or log-linear models")
        assert isinstance(on_cpu, ProductSolver)
        # The loop cannot ask for larger rules. Each player adds at most 1 to the spread.
        on_host, _ = on_cpu.spec.rules.search(len(on_cpu.subsets) + 1, self._most_log_scale)
        rules = RuleSequence._make(map(upload, on_host))
        n_others, n_targets = len(self._weights), len(on_cpu.subsets) * len(self._intercept)

        def solve(rows: Matrix) -> Floats:
            def steps(batch_rows: int) -> Iterator[Step]:
                return self._steps(
                    add_values, batch_rows, n_others, self._others, self._weights, rules
                )

            n_games = n_others * self._n_centres
            return require_finite(run_steps(steps, n_games, rows, n_targets))

        return solve

    def _steps(self, loop: Any, batch_rows: int, n_others: int, *arguments: Any) -> Iterator[Step]:
        """Splits each term's games into launches. Each centre has `n_others` games."""
        size = max(1, FACTORS_PER_LAUNCH // (batch_rows * self._n_columns))
        for term in self._terms:
            n_games = n_others * len(term.points)
            for first in range(0, n_games, size):
                end = min(first + size, n_games)
                share = (end - first) / (n_others * self._n_centres)
                yield Step(loop, (term, *arguments, first, end), share)


def _as_one_centre(exponent: LinearModel, unit: float) -> Term:
    """exp(exponent), with its products measured in the `unit` that the error bound refers to."""
    origin, log_scale = np.zeros((1, exponent.n_features)), exponent.intercept - np.log(unit)
    return Term(origin, np.full((1, 1), unit), "log-linear", exponent.weights[:, 0], log_scale)


def _upload_dense(matrix: Matrix) -> DeviceArray:
    n_rows, n_columns = matrix.shape
    what = f"A dense copy of {n_rows:,} centres or background rows for the GPU"
    require_memory(8 * n_rows * n_columns, what, 'Use device="cpu", which keeps them sparse')
    return upload(as_dense(matrix), np.float64)
