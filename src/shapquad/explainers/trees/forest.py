"""A tree ensemble laid out for the compiled loops, and the pieces cut from it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, starts_of
from shapquad.backends.trees.cutting import choose_pieces, copy_pieces
from shapquad.backends.trees.routing import CONDITION, RECENT_BITS, Conditions, number_conditions
from shapquad.backends.trees.splits import (
    SPLIT,
    Splits,
    edge_shares,
    flatten,
    link,
    list_other_players,
)
from shapquad.explainers.subsets import distinct_subsets, find_subsets
from shapquad.lazy import cached_property
from shapquad.memory import require_memory
from shapquad.models.trees import LEAF, TreeEnsemble

# Listing a term takes a few temporary int64 arrays with one entry for each of its players.
_BYTES_PER_TERM_AND_PLAYER = 48
# So many are listed at once. Only a single long path can have more, and it cannot be cut.
TERMS_AT_ONCE = 2**18


def runs_within(costs: Ints | Floats, budget: float) -> Iterator[slice]:
    """Consecutive runs of items that each cost at most `budget`, or are a single item."""
    ends = np.concatenate([[0], np.cumsum(costs)])
    start = 0
    while start < len(costs):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + budget, "right")) - 1)
        yield slice(start, stop)
        start = stop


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


def conditions_of(trees: TreeEnsemble, is_split: Bools) -> Conditions:
    """What each split asks, in the order of the nodes."""
    nodes, sets = np.flatnonzero(is_split), trees.categories
    conditions = np.zeros(len(nodes), CONDITION)
    conditions["threshold"], conditions["column"] = trees.threshold[nodes], trees.feature[nodes]
    conditions["missing_left"] = -trees.missing_left[nodes].astype(np.int32)
    conditions["first_word"] = -1
    has_split = is_split[sets.nodes]
    positions = np.searchsorted(nodes, sets.nodes[has_split])
    conditions["threshold"][positions] = 0.0
    conditions["first_word"][positions] = sets.starts[:-1][has_split]
    conditions["n_words"][positions] = np.diff(sets.starts)[has_split]
    return conditions


@dataclass(frozen=True, eq=False)
class Pieces:
    """Small trees, laid end to end."""

    splits: Splits
    starts: Ints

    def __len__(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def n_levels(self) -> int:
        """Room for the longest path, its leaf included."""
        return int(self.splits["depth"].max()) + 2

    @property
    def most_players(self) -> Ints:
        """The most distinct players on a path of each piece."""
        return self.splits["most_players"][self.starts[:-1]]

    def edge_shares(self, shares: Floats) -> Floats:
        """z for each split, given each one's left share."""
        z = np.empty(len(shares))
        edge_shares(self.splits, shares, np.empty((2, self.n_levels)), z)
        return z


def _require_room(n_terms: float, order: int) -> None:
    require_memory(
        n_terms * order * _BYTES_PER_TERM_AND_PLAYER,
        f"Listing up to {n_terms:,.0f} subsets of order {order} in these trees",
        "Use a lower order, or fewer players with groups=",
    )


@dataclass(frozen=True, eq=False)
class Terms:
    """The subsets that some splits add to: each split's player with others from its path.

    Attributes:
        starts: Split i has the terms `starts[i]:starts[i + 1]`.
        players: (n_terms, order), ascending.
        levels: (n_terms, order - 1), 1 + the depth of each other player's nearest split.
    """

    starts: Ints
    players: Ints
    levels: Ints

    @classmethod
    def of(cls, splits: Splits, order: int, n_players: int) -> Terms:
        own = splits["player"].astype(np.int64)
        if order == 1:
            return cls(np.arange(len(own) + 1), own[:, None], np.empty((len(own), 0), np.int32))
        counts = count_terms(splits, order)
        _require_room(counts.sum(), order)
        n_others = splits["n_players"] - 1
        other_starts = starts_of(n_others)
        other_levels, other_players = np.empty((2, other_starts[-1]), np.int32)
        path = np.empty(splits["depth"].max(initial=0) + 1, np.int64)
        list_other_players(splits, path, np.full(n_players, -1), other_levels, other_players)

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
        players.sort(axis=1)
        return cls(starts, players, levels)


class Forest:
    """One scalar tree for each tree and output, as one list of splits.

    Attributes:
        mean: Each output's expected value under the covers.
        constant: What the base value and the trees without a split add to each output.
        magnitude: The size of each output's rounding errors, in units of the float's epsilon.
    """

    def __init__(self, trees: TreeEnsemble, players: Ints, n_players: int) -> None:
        self.n_players, self.n_outputs = n_players, trees.n_outputs
        self.words = trees.categories.words if len(trees.categories.nodes) else None
        self.mean, self.constant = trees.base_value.copy(), trees.base_value.copy()
        self._subsets: dict[int, Ints] = {}
        is_split = trees.left != LEAF
        condition, player = np.zeros((2, len(is_split)), np.int32)
        condition[is_split] = self._number_conditions(trees, is_split)
        player[is_split] = players[trees.feature[is_split]]

        scratch = np.empty((3, np.diff(trees.tree_starts).max(initial=1)), np.int64)
        is_constant = np.empty(len(is_split), np.bool_)
        largest_leaves = np.zeros(self.n_outputs)
        lists = []
        for column in range(trees.value.shape[1]):
            values = np.where(is_split, 0.0, trees.value[:, column])
            outputs = trees.tree_output + column
            np.add.at(
                largest_leaves, outputs, np.maximum.reduceat(abs(values), trees.tree_starts[:-1])
            )
            splits = np.empty(np.count_nonzero(is_split), SPLIT)
            n_splits = flatten(
                trees.tree_starts,
                outputs,
                trees.left,
                trees.right,
                trees.cover,
                condition,
                player,
                values,
                is_constant,
                scratch,
                splits,
                self.mean,
                self.constant,
            )
            splits.resize(n_splits, refcheck=False)
            lists.append(splits)
        self.splits: Splits = lists[0] if len(lists) == 1 else np.concatenate(lists, dtype=SPLIT)
        link(self.splits, scratch, np.zeros(n_players, np.int64), np.full(len(self.conditions), -1))
        # Rounding errors in a sum over the trees grow like a random walk.
        n_terms = trees.n_trees * trees.value.shape[1] / self.n_outputs
        self.magnitude = (abs(trees.base_value) + largest_leaves) * (1 + math.sqrt(n_terms) / 4)

    def _number_conditions(self, trees: TreeEnsemble, is_split: Bools) -> Ints:
        """Keep the distinct conditions, and return each split's position among them."""
        conditions = conditions_of(trees, is_split)
        numbers, distinct = np.empty((2, len(conditions)), np.int32)
        recent = np.full(2**RECENT_BITS, -1, np.int32)
        n_distinct = number_conditions(
            conditions, trees.categories.words, recent, numbers, distinct
        )
        self.conditions = conditions.take(distinct[:n_distinct])
        return numbers

    @cached_property
    def roots(self) -> Ints:
        return np.flatnonzero(self.splits["depth"] == 0)

    @cached_property
    def most_players(self) -> int:
        """The most distinct players on any path."""
        return int(self.splits["most_players"][self.roots].max(initial=0))

    @cached_property
    def depth(self) -> int:
        """The depth of the deepest split."""
        return int(self.splits["depth"].max(initial=0))

    def stack_bytes(self, lanes: int) -> int:
        """About what walking the deepest tree takes: two slots a level, of players / 2 nodes."""
        return 8 * lanes * self.depth * self.most_players

    def cut(self, roots: Ints) -> Pieces:
        """The pieces rooted at these splits."""
        starts = starts_of(piece_sizes(self.splits.take(roots)))
        splits = np.empty(starts[-1], SPLIT)
        copy_pieces(self.splits, roots, starts, splits)
        return Pieces(splits, starts)

    def subsets(self, order: int) -> Ints:
        """The subsets of this size whose players share a path. All others are worth 0."""
        if order not in self._subsets:
            self._subsets[order] = self._list_subsets(order)
        return self._subsets[order]

    def _list_subsets(self, order: int) -> Ints:
        if order == 1:
            return np.flatnonzero(np.bincount(self.splits["player"]))[:, None]
        n_terms = count_terms(self.splits, order).sum()
        _require_room(min(n_terms, math.comb(len(self.subsets(1)), order)), order)
        sizes, is_root = most_terms(self.splits, order), np.empty(len(self.splits), np.bool_)
        must_be_cut = (sizes > TERMS_AT_ONCE) & (self.splits["n_subtrees"] > 0)
        choose_pieces(self.splits, np.where(must_be_cut, np.inf, 0.0), is_root)
        roots = np.flatnonzero(is_root)
        found: list[Ints] = [np.zeros((0, order), np.int64)]
        for run in runs_within(sizes[roots], TERMS_AT_ONCE):
            found.append(Terms.of(self.cut(roots[run]).splits, order, self.n_players).players)
            if sum(map(len, found)) > 2 * len(found[0]) or run.stop == len(roots):
                found = [distinct_subsets(np.concatenate(found), self.n_players)]
        return found[0]

    def targets(self, splits: Splits, terms: Terms) -> Ints:
        """Where each term goes in a row of results, which is subsets by outputs."""
        listed = self.subsets(terms.players.shape[1])
        outputs = np.repeat(splits["output"], np.diff(terms.starts)) if self.n_outputs > 1 else 0
        return find_subsets(listed, terms.players, self.n_players) * self.n_outputs + outputs
