"""Pair games on a scale that is not additive, and what is asked of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.coalitions.crediting import Movers
from shapquad.core.pair_games import PairGames
from shapquad.indices import Index

# From (n, m, k) outputs of a game, for n rows of a chunk at these positions, to (n, m, outputs).
BendOfRows: TypeAlias = Callable[[Floats, Ints], Floats]


@dataclass(frozen=True, eq=False)
class Wanted:
    """An index at some orders, for all subsets of the players that the model reads."""

    index: Index
    orders: tuple[int, ...]
    read: Ints
    n_outputs: int

    def zeros(self, n: int) -> list[Floats]:
        """(n, subsets, outputs) for each order."""
        counts = (math.comb(len(self.read), order) for order in self.orders)
        return [np.zeros((n, count, self.n_outputs)) for count in counts]


@dataclass(frozen=True, eq=False)
class BentPairs:
    """The games v(S) = bend(raw output of the hybrid row) of some pairs.

    Attributes:
        starts: (n_pairs, k) the raw output of the empty coalition.
        rows: The position of each pair's explained row in its chunk.
    """

    games: PairGames
    movers: Movers
    bend: BendOfRows
    starts: Floats
    rows: Ints

    def worths(self, gains: Floats, pairs: Ints) -> Floats:
        """(outputs, n, lanes) from what `games` gave for these pairs, which is overwritten."""
        gains += self.starts[pairs].T[:, :, None]
        # The lanes stay side by side in memory, which suits NumPy's loops and ours.
        bent = self.bend(gains.transpose(1, 2, 0), self.rows[pairs])
        return np.require(bent.transpose(2, 0, 1), np.float64, ["C", "W"])
