"""The games of pairs of rows on a bent scale, and what is asked of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from shapquad import budgets
from shapquad.arrays import Floats, Ints, Matrix
from shapquad.coalitions.crediting import Movers
from shapquad.core.bending import BentScale
from shapquad.core.pair_games import LANES, PairGames, RowPairs
from shapquad.core.scales import Arrange
from shapquad.indices import Index
from shapquad.lazy import cached_property

# Times are rough nanoseconds. They come from counts and never from a clock, so that a row always
# goes the same way. This one is for bending one raw output of one coalition.
NANOSECONDS_TO_BEND = 3.0


@dataclass(frozen=True, eq=False)
class Request:
    """Some rows, and the index that is wanted for all subsets of the players that the model reads.

    Attributes:
        ends: (n, k) the rows' raw outputs.
        offset, y: As in a `Chunk`.
        read: The players that the model reads, ascending.
    """

    scale: BentScale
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
        return self.scale.bend(outputs, offset, y)

    @cached_property
    def gaps(self) -> Floats:
        """(n, outputs) what efficient values add up to."""
        outputs = self.bend(self.ends[:, None], np.arange(len(self.ends)))[:, 0]
        return outputs - self.scale.base_values(self.offset, self.y)

    def zeros(self, n: int) -> list[Floats]:
        """(n, subsets, outputs) for each order."""
        counts = (math.comb(len(self.read), order) for order in self.orders)
        return [np.zeros((n, count, self.scale.bend.n_outputs)) for count in counts]

    def pairs(self, others: Ints) -> BentPairs:
        """The games of all rows against the background's rows at these positions."""
        games = self.scale.game.pair_games(RowPairs(self.rows, self.scale.background.rows[others]))
        starts = np.tile(self.scale.starts[others], (len(self.ends), 1))
        rows = np.repeat(np.arange(len(self.ends)), len(others))
        return BentPairs(self, games, Movers.of(games.matters, self.read), starts, rows)

    @property
    def pairs_at_once(self) -> int:
        """As many as fit in a task's memory, and take a part of a step to set up."""
        scale = self.scale
        n_values = sum(math.comb(len(self.read), order) for order in self.orders)
        width = 2 * scale.spec.n_players + scale.form.n_features + scale.bend.n_outputs * n_values
        by_time = budgets.STEP_NANOSECONDS / 8 / scale.game.pair_costs.pair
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
