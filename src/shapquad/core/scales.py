"""From the game of the raw output to values on the scale that the caller asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.core.chunks import Chunk
from shapquad.core.game import Game, Solver, SubsetList
from shapquad.core.guard import Guard
from shapquad.core.threads import in_steps
from shapquad.indices import Index
from shapquad.models.links import Link

# exp(x) is off by x roundings, up to about 700, and a log-link model's values can dwarf their sum.
_ROUNDING_OF_A_VALUE = 1e-13
# Values that are this many times their sum leave it only about four of float64's digits.
_MOST_CANCELLATION = 1e11


# A linear map from each solver's (n, subsets, outputs) values to the arrays that a result holds.
Arrange: TypeAlias = Callable[[list[Floats]], list[Floats]]


class Solution(NamedTuple):
    """A chunk's arranged values.

    Attributes:
        error_bound: A proven bound on the error of a solver's values. None if there is none.
        standard_errors: Shaped like the values, if any row was sampled.
        relative_error: Then, the largest of them as a share of its row's largest value.
        method: The last of `METHODS` that any row took.
    """

    values: list[Floats]
    error_bound: float | None
    standard_errors: list[Floats] | None = None
    relative_error: float = 0.0
    method: str = "formula"


class Scale(ABC):
    """A game, and the function of its raw output that is explained.

    Attributes:
        numbers_per_row: What a row takes in working memory for each raw output, beside its values.
    """

    numbers_per_row = 0

    def __init__(self, game: Game, guard: Guard) -> None:
        self.game, self._guard = game, guard

    def count_subsets(self, order: int) -> int:
        return self.game.count_subsets(order)

    def solver(self, index: Index, order: int, n_rows: int) -> SubsetList:
        return self.game.solver(index, order, n_rows)

    def check(self, chunk: Chunk, raw: Floats | None = None) -> None:
        """Run the guard on a chunk's raw outputs. It predicts its sample if they are not given."""

        def outputs_of(sample: Ints) -> Floats:
            return self.game.predict(chunk.encoded[sample]) if raw is None else raw[sample]

        self._guard.check(chunk.inputs, self.game.magnitude, outputs_of)

    def predict(self, chunk: Chunk) -> Floats:
        """The explained outputs, (n, outputs)."""
        raw = self.game.predict(chunk.encoded)
        self.check(chunk, raw)
        return self._outputs(raw, chunk.offset, chunk.y)

    @abstractmethod
    def _outputs(self, raw: Floats, offset: Floats | None, y: Floats | None) -> Floats:
        """The explained outputs, from (n, k) raw ones."""

    @abstractmethod
    def base_values(self, offset: Floats | None, y: Floats | None) -> Floats:
        """The value of the empty coalition, (n or 1, outputs)."""

    @abstractmethod
    def solve(
        self, chunk: Chunk, solvers: Sequence[Any], index: Index, arrange: Arrange
    ) -> Solution:
        """The values of a chunk that the guard passes, with what `solver` gave for each order."""


class AdditiveScale(Scale):
    """The game's own output. An offset is added to it or, under `offset_link`, multiplies it."""

    def __init__(self, game: Game, guard: Guard, offset_link: Link | None) -> None:
        super().__init__(game, guard)
        self._offset_link = offset_link

    def _outputs(self, raw: Floats, offset: Floats | None, y: Floats | None) -> Floats:
        if offset is None:
            return raw
        return raw + offset if self._offset_link is None else raw * self._offset_link(offset)

    def base_values(self, offset: Floats | None, y: Floats | None) -> Floats:
        return self._outputs(self.game.base_value[None], offset, y)

    def solve(
        self, chunk: Chunk, solvers: Sequence[Solver], index: Index, arrange: Arrange
    ) -> Solution:
        bound = max(solver.error_bound(chunk.encoded) for solver in solvers)
        values = [solver.solve(chunk.encoded) for solver in in_steps(solvers)]
        if index.is_efficient and solvers[0].subsets.shape[1] == 1:
            self._check_sums(chunk, values[0], solvers[0])
        else:
            self.check(chunk)
        if self._offset_link is None or chunk.offset is None:
            return Solution(arrange(values), bound)
        factors = self._offset_link(chunk.offset)[:, None]
        return Solution(
            arrange([each * factors for each in values]), bound and bound * float(factors.max())
        )

    def _check_sums(self, chunk: Chunk, values: Floats, solver: Solver) -> None:
        """Shapley values add up to the output, so the guard can check the values themselves."""
        game = self.game
        if game.may_cancel:
            _require_a_meaningful_sum(values, game.magnitude)

        def slack_of(sample: Ints) -> Floats:
            quadrature = len(solver.subsets) * solver.error_bound(chunk.encoded[sample])
            return quadrature + _ROUNDING_OF_A_VALUE * abs(values[sample]).sum(axis=1)

        self._guard.check(
            chunk.inputs,
            game.magnitude,
            lambda sample: game.base_value + values[sample].sum(axis=1),
            slack_of,
        )


def _require_a_meaningful_sum(values: Floats, magnitude: Floats) -> None:
    """Refuse (n, features, k) values whose sum, which results show as the output, is rounding."""
    sizes, sums = abs(values).sum(axis=1), abs(values.sum(axis=1))
    is_lost = sizes / _MOST_CANCELLATION > magnitude + sums
    if is_lost.any():
        row, output = np.argwhere(is_lost)[0]
        raise ValueError(
            f"Under the log link, a row has values of up to "
            f"{abs(values[row, :, output]).max():.1e} that cancel, so their sum is lost in "
            f"rounding. Look for extreme or collinear columns in the rows and the background, or "
            f"explain the logarithm of the mean."
        )
