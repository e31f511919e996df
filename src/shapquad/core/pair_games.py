"""The game of one explained row against one background row, coalition by coalition.

A coalition's *hybrid row* takes its players' columns from the explained row, and the others from
the background row. A scale that is not additive needs the form's output on those rows. Each kind of
form works that out without making the rows, for 64 coalitions at a time: a *block*, in which each
coalition is one bit of a word and one lane of a vector.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints

LANES = 64
LANE_BITS = 6  # so many players take all their combinations within one block
# The lanes in which each of those players is present, if a lane's number is its coalition.
LANE_MASKS = np.packbits(
    np.arange(LANES) >> np.arange(LANE_BITS)[:, None] & 1, axis=1, bitorder="little"
).view("<i8")[:, 0]


class Blocks(NamedTuple):
    """Any coalitions.

    Attributes:
        pairs: The pair that each block belongs to.
        slots: (n_pairs, n_players) each player's number among those who matter in the pair.
        present: (n_blocks, slots) the lanes in which each of them is present.
    """

    pairs: Ints
    slots: Ints
    present: Ints


class Cube(NamedTuple):
    """For each of some pairs, all coalitions of its first `n_free` slots, in binary order.

    Attributes:
        n_free: At least `LANE_BITS`.
        fixed: Bit i says whether the slot `n_free + i` is present in all of them.
    """

    pairs: Ints
    slots: Ints
    n_free: int
    fixed: int


class PairCosts(NamedTuple):
    """Rough nanoseconds for setting up a pair, and for one coalition of a cube and of a block."""

    pair: float
    in_cube: float
    in_block: float

    @classmethod
    def total(cls, parts: Sequence[PairCosts]) -> PairCosts:
        return cls(*map(sum, zip(*parts, strict=True)))


class PairGames(ABC):
    """The games of all pairs of some rows and some background rows, the latter varying fastest.

    Both methods give the hybrid rows' outputs less the background row's, in a new array.

    Attributes:
        matters: (n_pairs, n_players) whether a player can change the output.
    """

    matters: Bools

    @abstractmethod
    def in_blocks(self, blocks: Blocks) -> Floats:
        """(n_outputs, n_blocks, LANES)."""

    @abstractmethod
    def in_cube(self, cube: Cube) -> Floats:
        """(n_outputs, len(cube.pairs), 2 ** cube.n_free)."""


class SummedPairGames(PairGames):
    """The sum over parts of their outputs times a matrix of weights, (own outputs, n_outputs)."""

    def __init__(self, parts: Sequence[tuple[PairGames, Floats]]) -> None:
        self._parts = parts
        self.matters = np.logical_or.reduce([part.matters for part, _ in parts])

    def in_blocks(self, blocks: Blocks) -> Floats:
        return self._sum([part.in_blocks(blocks) for part, _ in self._parts])

    def in_cube(self, cube: Cube) -> Floats:
        return self._sum([part.in_cube(cube) for part, _ in self._parts])

    def _sum(self, outputs: list[Floats]) -> Floats:
        total = np.zeros((self._parts[0][1].shape[1], *outputs[0].shape[1:]))
        for own, (_, weights) in zip(outputs, self._parts, strict=True):
            for source, target in np.argwhere(weights):
                total[target] += weights[source, target] * own[source]
        return total
