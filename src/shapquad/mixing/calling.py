"""Pair games that make each coalition's hybrid row, and call a function on it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shapquad import budgets
from shapquad.arrays import Bools, Floats, Ints, in_batches
from shapquad.core.pair_games import LANES, Blocks, Cube, PairGames
from shapquad.core.threads import finish_step
from shapquad.data import Table
from shapquad.data.hybrids import Hybrids

_MOST_ROWS_PER_CALL = 8192  # enough to hide a model's cost for each call


class CalledPairGames(PairGames):
    """Pair i is the row `rows[i]` of the hybrids with the donor `donors[i]`.

    `starts` holds the donors' own outputs, by pair.
    """

    def __init__(
        self,
        hybrids: Hybrids,
        rows: Ints,
        donors: Ints,
        matters: Bools,
        starts: Floats,
        predict: Callable[[Table], Floats],
    ) -> None:
        self._hybrids, self._rows, self._donors, self.matters = hybrids, rows, donors, matters
        self._starts, self._predict = starts, predict

    def in_blocks(self, blocks: Blocks) -> Floats:
        def present(numbers: Ints) -> Bools:
            block, lane = np.divmod(numbers[:, None], LANES)
            return blocks.present[block, blocks.slots[blocks.pairs[block[:, 0]]]] >> lane & 1 == 1

        gains = self._gains(np.repeat(blocks.pairs, LANES), present)
        return gains.reshape(len(gains), -1, LANES)

    def in_cube(self, cube: Cube) -> Floats:
        """Slots beyond a pair's players change nothing, so their coalitions are copies."""
        size = 1 << min(cube.n_free, int(self.matters[cube.pairs].sum(axis=1).max()))

        def present(numbers: Ints) -> Bools:
            position, free = np.divmod(numbers, size)
            coalitions = free | cube.fixed << cube.n_free
            return coalitions[:, None] >> cube.slots[cube.pairs[position]].clip(0) & 1 == 1

        gains = self._gains(np.repeat(cube.pairs, size), present)
        return np.tile(gains.reshape(len(gains), -1, size), (1 << cube.n_free) // size)

    def _gains(self, pairs: Ints, present: Callable[[Ints], Bools]) -> Floats:
        """(n_outputs, n) for coalitions of these pairs, whose players `present` gives by number."""
        gains = np.empty((self._starts.shape[1], len(pairs)))
        width = max(self._hybrids.width, self.matters.shape[1])
        size = min(_MOST_ROWS_PER_CALL, budgets.TASK_BYTES // (8 * width))
        for batch in in_batches(len(pairs), size):
            own = pairs[batch]
            table = self._hybrids.table(self._rows[own], self._donors[own], present(batch))
            gains[:, batch] = (self._predict(table) - self._starts[own]).T
            finish_step()
        return gains
