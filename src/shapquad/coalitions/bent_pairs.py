"""The games of pairs of rows, how they are evaluated, and what is asked of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, Matrix
from shapquad.coalitions.crediting import Movers
from shapquad.core.bending import Bend
from shapquad.core.pair_games import LANES, PairCosts, PairGames
from shapquad.core.scales import Arrange
from shapquad.indices import Index

# Times are rough nanoseconds. They come from counts and never from a clock, so that a row always
# goes the same way. This one is for bending one raw output of one coalition.
NANOSECONDS_TO_BEND = 3.0


@dataclass(frozen=True, eq=False)
class Evaluator:
    """All that the enumerator and the sampler know about a model and its background.

    Attributes:
        games: The games of some rows against the background's rows at some positions.
        starts: (n_background, k) the raw outputs of the background's rows.
        width: About how many numbers it takes to set up a pair.
        calls_model: Whether each coalition is a call of the user's code.
    """

    games: Callable[[Matrix, Ints], PairGames]
    starts: Floats
    weights: Floats
    bend: Bend
    costs: PairCosts
    width: int
    calls_model: bool


@dataclass(frozen=True, eq=False)
class Request:
    """Some rows, and the index that is wanted for all subsets of the players that the model reads.

    Attributes:
        ends: (n, k) the rows' raw outputs.
        offset, y: As in a `Chunk`.
        read: The players that the model reads, ascending.
    """

    evaluator: Evaluator
    rows: Matrix
    ends: Floats
    offset: Floats | None
    y: Floats | None
    index: Index
    orders: tuple[int, ...]
    read: Ints
    arrange: Arrange

    def of_rows(self, rows: Ints) -> Request:
        offset, y = (None if each is None else each[rows] for each in (self.offset, self.y))
        return replace(self, rows=self.rows[rows], ends=self.ends[rows], offset=offset, y=y)

    def bend(self, outputs: Floats, rows: Ints) -> Floats:
        """(n, m, outputs) from (n, m, k) raw outputs, for the n rows at these positions."""
        offset, y = (None if each is None else each[rows] for each in (self.offset, self.y))
        return self.evaluator.bend(outputs, offset, y)

    def zeros(self, n: int) -> list[Floats]:
        """(n, subsets, outputs) for each order."""
        counts = (math.comb(len(self.read), order) for order in self.orders)
        return [np.zeros((n, count, self.evaluator.bend.n_outputs)) for count in counts]

    def pairs(self, others: Ints) -> BentPairs:
        """The games of all rows against the background's rows at these positions."""
        games = self.evaluator.games(self.rows, others)
        starts = np.tile(self.evaluator.starts[others], (len(self.ends), 1))
        rows = np.repeat(np.arange(len(self.ends)), len(others))
        return BentPairs(self, games, Movers.of(games.matters, self.read), starts, rows)

    @property
    def n_values(self) -> int:
        """Of one row, raw or bent, whichever are more."""
        n_subsets = sum(math.comb(len(self.read), order) for order in self.orders)
        return n_subsets * max(self.evaluator.bend.n_outputs, self.ends.shape[1])

    @property
    def pairs_at_once(self) -> int:
        """As many as fit in a task's memory, and take a part of a step to set up."""
        width = self.evaluator.width + self.n_values
        by_time = budgets.STEP_NANOSECONDS / 8 / self.evaluator.costs.pair
        return max(1, int(min(max(LANES, by_time), budgets.TASK_BYTES / (16 * width))))


@dataclass(frozen=True, eq=False)
class BentPairs:
    """The games v(S) = bend(raw output of the hybrid row) of some pairs.

    Attributes:
        starts: (n_pairs, k) the raw output of the empty coalition.
        rows: The position of each pair's explained row in the request.
    """

    request: Request
    games: PairGames
    movers: Movers
    starts: Floats
    rows: Ints

    def worths(self, gains: Floats, pairs: Ints) -> Floats:
        """(outputs, n, lanes) from the `gains` of these pairs, which become their raw outputs."""
        gains += self.starts[pairs].T[:, :, None]
        # The lanes stay side by side in memory, which suits NumPy's loops and ours.
        bent = self.request.bend(gains.transpose(1, 2, 0), self.rows[pairs])
        return np.require(bent.transpose(2, 0, 1), np.float64, ["C", "W"])
