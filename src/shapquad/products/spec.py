"""Says which values of a product game are wanted, and for which players."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.core.subsets import all_subsets, subset_ranks
from shapquad.data import is_sparse
from shapquad.indices import Index, Moebius
from shapquad.lazy import cached_property
from shapquad.products.node_counts import RuleChooser

# What an absent player's factor is: 1, that of a background row, or the same as when present.
DROPPED, FROM_BACKGROUND, UNCHANGED = range(3)


class ActivePlayers:
    """The `count` players that own a column. The loops number them from 0, without gaps.

    Attributes:
        owners, n_players: Each of the form's columns' player among all players, and their number.
        ids: Each active player's number among all players, ascending.
        columns: The form's columns, sorted by player.
        of_column: The active player of each sorted column.
        starts: Each active player's first sorted column.
    """

    def __init__(self, players: Ints, n_players: int) -> None:
        self.columns = np.argsort(players, kind="stable")
        self.ids, self.starts, self.of_column = np.unique(
            np.asarray(players, np.int64)[self.columns], return_index=True, return_inverse=True
        )
        self.count, self.owners, self.n_players = len(self.ids), players, n_players
        self._is_sorted = bool((np.diff(self.columns) == 1).all())

    def sort(self, rows: Matrix) -> Matrix:
        """`rows` in float64 with sorted columns: a C-ordered array, or CSR with sorted indices."""
        rows = rows if self._is_sorted else rows[:, self.columns]
        if not is_sparse(rows):
            return np.ascontiguousarray(rows, np.float64)
        rows = rows.astype(np.float64, copy=False)
        return rows if rows.has_sorted_indices else rows.sorted_indices()

    def count_subsets(self, order: int) -> int:
        return math.comb(self.count, order)

    def for_all_players(self, values: Floats) -> Floats:
        """(n_rows, n_active, k) as (n_rows, n_players, k), with zeros for the other players."""
        padded = np.zeros((len(values), self.n_players, values.shape[2]))
        padded[:, self.ids] = values
        return padded


@dataclass(frozen=True, eq=False)
class ValueSpec:
    """An index for all subsets of `order` active players. Order 0 is the mean of the product.

    Attributes:
        absence: `DROPPED`, `FROM_BACKGROUND` or `UNCHANGED`.
        index: By default t = 0, which a gradient moves to the players' own probabilities.
        tolerance: The quadrature error allowed for each unit of coefficient.
    """

    players: ActivePlayers
    absence: int
    order: int
    index: Index = field(default_factory=Moebius)
    tolerance: float = 0.0

    @cached_property
    def subsets(self) -> Ints:
        return all_subsets(self.players.count, self.order)

    @cached_property
    def ranks(self) -> Ints:
        return subset_ranks(self.players.count, self.order)

    @property
    def rules(self) -> RuleChooser:
        return RuleChooser(self.index, self.tolerance, self.players.count, self.order)

    @property
    def complex_rules(self) -> RuleChooser:
        return replace(self.rules, has_complex_factors=True)
