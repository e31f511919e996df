"""Which subsets of players each split adds to.

At order k, a split has one term for each choice of k - 1 other players on the path above it. The
term belongs to the subset of those players and the split's own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from shapquad.arrays import Floats, Ints, starts_of
from shapquad.budgets import TASK_BYTES
from shapquad.jit.compiling import compiled
from shapquad.memory import require_memory
from shapquad.trees.flatten import Splits

# Listing a term takes a few temporary int64 arrays with one entry for each of its players.
_BYTES_PER_TERM_AND_PLAYER = 48
# This many terms are listed at once. Only a single long path, which cannot be cut, may have more.
TERMS_AT_ONCE = TASK_BYTES // 64


def subsets_per_split(n_others: Ints, order: int) -> Floats:
    """C(n_others, order - 1): how many subsets a split adds to. Floats, since these can be huge."""
    counts = [min(math.comb(n, order - 1), 10**30) for n in range(n_others.max(initial=0) + 1)]
    return np.array(counts, np.float64)[n_others]


def count_terms(splits: Splits, order: int) -> Floats:
    """How many subsets each split adds to."""
    return subsets_per_split(splits["n_players"] - 1, order)


def piece_sizes(roots: Splits) -> Ints:
    """How many splits the piece rooted at each of these has: its subtree's and its path's."""
    return roots["size"].astype(np.int64) + roots["depth"]


def most_terms(roots: Splits, order: int) -> Floats:
    """At most how many terms the piece rooted at each of these splits has."""
    return piece_sizes(roots) * subsets_per_split(roots["most_players"] - 1, order)


def require_room_for_terms(n_terms: float, order: int) -> None:
    require_memory(
        n_terms * order * _BYTES_PER_TERM_AND_PLAYER,
        f"Listing up to {n_terms:,.0f} subsets of order {order} in these trees",
        "Use a lower order, or fewer players with groups=",
    )


@dataclass(frozen=True, eq=False)
class SplitTerms:
    """The terms of a list of splits.

    Attributes:
        starts: Split i has the terms `starts[i]:starts[i + 1]`.
        players: (n_terms, order), ascending.
        levels: (n_terms, order - 1), 1 + the depth of each other player's nearest split.
    """

    starts: Ints
    players: Ints
    levels: Ints

    @classmethod
    def of(cls, splits: Splits, order: int, n_players: int) -> SplitTerms:
        own = splits["player"].astype(np.int64)
        if order == 1:
            return cls(np.arange(len(own) + 1), own[:, None], np.empty((len(own), 0), np.int32))
        counts = count_terms(splits, order)
        require_room_for_terms(counts.sum(), order)
        n_others = splits["n_players"] - 1
        other_starts = starts_of(n_others)
        other_levels, other_players = np.empty((2, other_starts[-1]), np.int32)
        path = np.empty(splits["depth"].max(initial=0) + 1, np.int64)
        _list_other_players(splits, path, np.full(n_players, -1), other_levels, other_players)

        starts = starts_of(counts.astype(np.int64))
        players = np.empty((starts[-1], order), np.int64)
        levels = np.empty((starts[-1], order - 1), np.int32)
        for count in np.unique(n_others[n_others >= order - 1]):
            which = np.flatnonzero(n_others == count)
            choices = np.array(list(combinations(range(count), order - 1)))
            chosen = other_starts[which, None, None] + choices
            terms = starts[which, None] + np.arange(len(choices))
            levels[terms], players[terms, 1:] = other_levels[chosen], other_players[chosen]
            players[terms, 0] = own[which, None]
        if order == 2:  # quicker than sorting
            players[:, 0], players[:, 1] = np.minimum(*players.T), np.maximum(*players.T)
        else:
            players.sort(axis=1)
        return cls(starts, players, levels)


@compiled
def _list_other_players(
    splits: Splits, path: Ints, last_split: Ints, levels: Ints, players: Ints
) -> None:
    """List, split by split, the other players on its path and 1 + the depth of their last split.

    `path` has room for the deepest path, and `last_split` holds a -1 for each player.
    """
    n_listed = 0
    for position in range(len(splits)):
        split = splits[position]
        path[split.depth], last_split[split.player] = split.player, position
        for level in range(np.int64(split.depth), 0, -1):
            if last_split[path[level - 1]] != position:
                last_split[path[level - 1]] = position
                levels[n_listed], players[n_listed] = level, path[level - 1]
                n_listed += 1
