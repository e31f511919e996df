"""The base class of every game on a GPU."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from shapquad.arrays import Floats, FloatType, Matrix
from shapquad.core.game import Game, Solver
from shapquad.data.device import current_card, on_card, require_cuda
from shapquad.errors import AdditivityError
from shapquad.indices import Index

# The two devices round differently. The guard holds the CPU's own sums to the same tolerance.
_TOLERANCES = {np.float64: 1e-9, np.float32: 2e-6}
_ROWS_TO_CHECK = 2  # the CPU solves this many without setting up blocks of rows

# Takes the rows, and returns (n_rows, n_subsets * n_outputs).
Solve: TypeAlias = Callable[[Matrix], Floats]


def refusal(what: str) -> ValueError:
    return ValueError(f'device="cuda" does not cover {what}. Use device="cpu".')


class DeviceGame(Game):
    """Takes from the CPU's game all that does not depend on the rows.

    It works on the card that was current when it was built, whichever thread calls it. A subclass
    that uploads arrays in its constructor does so within `on_card(self.card)`.
    """

    def __init__(self, on_cpu: Game, is_guarded: bool, dtype: FloatType = np.float64) -> None:
        require_cuda()
        self.tolerance = _TOLERANCES[dtype]
        self.on_cpu, self.is_guarded, self.card = on_cpu, is_guarded, current_card()
        self.name, self.base_value = on_cpu.name, on_cpu.base_value
        self.magnitude = on_cpu.magnitude
        self.longest_product, self.may_cancel = on_cpu.longest_product, on_cpu.may_cancel

    @abstractmethod
    def predict_on_card(self, rows: Matrix) -> Floats:
        """`predict`, called while the game's card is current."""

    @abstractmethod
    def prepare_on_card(self, on_cpu: Solver, index: Index, order: int, n_rows: int) -> Solve:
        """Upload what it takes to compute the values of `on_cpu.subsets`."""

    def predict(self, rows: Matrix) -> Floats:
        with on_card(self.card):
            return self.predict_on_card(rows)

    def count_subsets(self, order: int) -> int:
        return self.on_cpu.count_subsets(order)

    def solver(self, index: Index, order: int, n_rows: int) -> Solver:
        on_cpu = self.on_cpu.solver(index, order, _ROWS_TO_CHECK)
        with on_card(self.card):
            return _DeviceSolver(self, self.prepare_on_card(on_cpu, index, order, n_rows), on_cpu)

    def gradient(self, rows: Matrix, probabilities: Floats) -> tuple[Floats, Floats]:
        raise refusal("gradients, credit curves or rankings")


class _DeviceSolver(Solver):
    """Solves on the device what `on_cpu` solves.

    The guard's sum cannot check interactions, or indices other than Shapley's. So the first and
    the last row of the first chunk are also compared with the CPU's values.
    """

    def __init__(self, game: DeviceGame, solve: Solve, on_cpu: Solver) -> None:
        self._game, self._solve, self._on_cpu = game, solve, on_cpu
        self.subsets, self._needs_check = on_cpu.subsets, game.is_guarded

    def solve(self, rows: Matrix) -> Floats:
        shape = (rows.shape[0], len(self.subsets), len(self._game.magnitude))
        with on_card(self._game.card):
            values = self._solve(rows).reshape(shape)
            if self._needs_check and values.size:
                sample = np.linspace(0, len(values) - 1, _ROWS_TO_CHECK).astype(np.int64)
                self._compare(values[sample], rows[sample])
                self._needs_check = False
        return values

    def error_bound(self, rows: Matrix) -> float:
        return self._on_cpu.error_bound(rows)

    def _compare(self, values: Floats, rows: Matrix) -> None:
        expected = self._on_cpu.solve(rows)
        # The devices may choose different quadrature rules, each within the error bound.
        slack = 2 * self.error_bound(rows)
        gaps = abs(values - expected)
        size = self._game.magnitude + abs(expected).max()
        if not (gaps <= self._game.tolerance * size + slack).all():
            raise AdditivityError(
                f"The GPU's values differ from the CPU's by up to {gaps.max():.3g}. Use "
                f'device="cpu", and please report it, with the card and numba-cuda\'s version.'
            )
