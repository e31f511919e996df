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

from shapquad.arrays import Bools, Floats, Ints, Matrix
from shapquad.data import is_sparse
from shapquad.indices import Index

LANES = 64
HALF = LANES // 2  # a sampled block holds so many coalitions, and then their complements
LANE_BITS = 6  # so many players take all their combinations within one block
# The lanes in which each of those players is present, if a lane's number is its coalition.
LANE_MASKS = np.packbits(
    np.arange(LANES) >> np.arange(LANE_BITS)[:, None] & 1, axis=1, bitorder="little"
).view("<i8")[:, 0]


class Mixtures(NamedTuple):
    """For each pair, a few hybrid rows that hold every value that each column can take.

    A column depends on a set of at most `LANE_BITS` players. A *choice* has a bit for each of them,
    which is set if that player is present.

    Attributes:
        columns: (hybrids, pairs, columns). Hybrid 0 is the background row, and 1 the explained row.
        set_of_column: Each column's set.
        sizes, members: How many players each set has, and (sets, LANE_BITS) who they are.
        hybrid_of: (sets, LANES) the hybrid that holds each choice.
    """

    columns: Floats
    set_of_column: Ints
    sizes: Ints
    members: Ints
    hybrid_of: Ints


class RowPairs(NamedTuple):
    """All pairs of some explained rows and some background rows, the latter varying fastest.

    There are `mixtures` only if a column depends on several players, and the game `has_clauses`.
    """

    rows: Matrix
    others: Matrix
    mixtures: Mixtures | None = None

    def of_rows(self, first: int, end: int) -> RowPairs:
        if (mixtures := self.mixtures) is not None:
            pairs = slice(first * self.others.shape[0], end * self.others.shape[0])
            mixtures = mixtures._replace(columns=mixtures.columns[:, pairs])
        return RowPairs(self.rows[first:end], self.others, mixtures)

    def of_columns(self, columns: Ints, reads_sparse: bool) -> RowPairs:
        rows, others = (select_columns(each, columns, reads_sparse) for each in self[:2])
        if (mixtures := self.mixtures) is None:
            return RowPairs(rows, others)
        own = mixtures.columns[:, :, columns], mixtures.set_of_column[columns]
        is_mixed = (mixtures.sizes[own[1]] > 1).any()
        return RowPairs(rows, others, Mixtures(*own, *mixtures[2:]) if is_mixed else None)


def select_columns(rows: Matrix, columns: Ints, reads_sparse: bool) -> Matrix:
    own = rows[:, columns]
    return own.toarray() if is_sparse(own) and not reads_sparse else own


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
    """The games of some `RowPairs`.

    `in_blocks` and `in_cube` give a new array: the hybrid rows' outputs less the background row's.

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

    def values(self, index: Index, order: int, read: Ints) -> Floats:
        """(n_outputs, n_pairs, subsets) for all subsets of the players `read`, in lexical order."""
        raise TypeError("Only the pair games of a game that `has_clauses` can do this.")


class SummedPairGames(PairGames):
    """The sum over parts of their outputs times a matrix of weights, (own outputs, n_outputs)."""

    def __init__(self, parts: Sequence[tuple[PairGames, Floats]]) -> None:
        self._parts = parts
        self.matters = np.logical_or.reduce([part.matters for part, _ in parts])

    def in_blocks(self, blocks: Blocks) -> Floats:
        return self._sum([part.in_blocks(blocks) for part, _ in self._parts])

    def in_cube(self, cube: Cube) -> Floats:
        return self._sum([part.in_cube(cube) for part, _ in self._parts])

    def values(self, index: Index, order: int, read: Ints) -> Floats:
        return self._sum([part.values(index, order, read) for part, _ in self._parts])

    def _sum(self, outputs: list[Floats]) -> Floats:
        total = np.zeros((self._parts[0][1].shape[1], *outputs[0].shape[1:]))
        for own, (_, weights) in zip(outputs, self._parts, strict=True):
            for source, target in np.argwhere(weights):
                total[target] += weights[source, target] * own[source]
        return total
