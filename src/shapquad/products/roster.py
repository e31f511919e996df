"""Which columns make up which player, and the subsets of those players."""

from __future__ import annotations

import math

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix
from shapquad.core.subsets import all_subsets, subset_ranks
from shapquad.data import is_sparse


class Roster:
    """Sorts columns by player, and numbers the *members*: the players that own a column.

    Attributes:
        n_players: The number of all players.
        members: The player behind each member, ascending.
        columns: The form's columns, sorted by player.
        column_members: The member of each sorted column.
        member_starts: Each member's first sorted column.
    """

    def __init__(self, players: Ints, n_players: int) -> None:
        self.n_players = n_players
        self.columns = np.argsort(players, kind="stable")
        self.members, self.member_starts, self.column_members = np.unique(
            np.asarray(players, np.int64)[self.columns], return_index=True, return_inverse=True
        )
        self._is_sorted = bool((np.diff(self.columns) == 1).all())

    def sort(self, rows: Matrix) -> Matrix:
        """`rows` in float64 with sorted columns: a C-ordered array, or CSR with sorted indices."""
        rows = rows if self._is_sorted else rows[:, self.columns]
        if not is_sparse(rows):
            return np.ascontiguousarray(rows, np.float64)
        rows = rows.astype(np.float64, copy=False)
        return rows if rows.has_sorted_indices else rows.sorted_indices()

    def count_subsets(self, order: int) -> int:
        return math.comb(len(self.members), order)

    def subsets(self, order: int) -> Ints:
        return all_subsets(len(self.members), order)

    def ranks(self, order: int) -> Ints:
        return subset_ranks(len(self.members), order)

    def for_all_players(self, values: Floats) -> Floats:
        """(n_rows, n_members, k) as (n_rows, n_players, k), with zeros for the other players."""
        spread = np.zeros((len(values), self.n_players, values.shape[2]))
        spread[:, self.members] = values
        return spread
