"""A tree ensemble laid out for the compiled loops, and the pieces cut from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from shapquad.arrays import Floats, Ints, runs_within, starts_of
from shapquad.core.subsets import distinct_subsets, find_subsets
from shapquad.lazy import cached_property
from shapquad.memory import require_memory
from shapquad.models.trees import TreeEnsemble
from shapquad.trees.cutting import choose_pieces, copy_pieces
from shapquad.trees.flattening import distinct_conditions, flatten_trees
from shapquad.trees.routing import Conditions
from shapquad.trees.splits import SPLIT, Splits, edge_shares, list_other_players

# Listing a term takes a few temporary int64 arrays with one entry for each of its players.
_BYTES_PER_TERM_AND_PLAYER = 48
# So many are listed at once. Only a single long path can have more, and it cannot be cut.
TERMS_AT_ONCE = 2**18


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
        width: How many columns of the leaves it holds: all, or the first that take `enough_bytes`.
        roots: Where each tree that has a split starts.
        mean: Each output's expected value under the covers.
        constant: What the base value and the trees without a split add to each output.
        magnitude: The size of each output's rounding errors, in units of the float's epsilon.
    """

    def __init__(
        self,
        trees: TreeEnsemble,
        players: Ints,
        n_players: int,
        numbered: tuple[Conditions, Ints] | None = None,
        enough_bytes: float = math.inf,
    ) -> None:
        """`numbered` is the trees' `distinct_conditions`, if the caller has them."""
        self.words = trees.categories.words if len(trees.categories.nodes) else None
        self._subsets: dict[int, Ints] = {}
        self.conditions, numbers = numbered or distinct_conditions(trees)
        self.splits, summaries = flatten_trees(trees, numbers, players, n_players, enough_bytes)
        self.n_players, self.width = n_players, len(summaries)
        self.n_outputs = trees.n_outputs - trees.value.shape[1] + self.width
        sizes = summaries["n_splits"].ravel()
        self.roots: Ints = starts_of(sizes[sizes > 0])[:-1]

        def by_output(by_tree: Floats) -> Floats:
            outputs = trees.tree_output + np.arange(len(by_tree))[:, None]
            return np.bincount(outputs.ravel(), by_tree.ravel(), self.n_outputs).astype(np.float64)

        base, means = trees.base_value[: self.n_outputs], summaries["mean"]
        self.mean = base + by_output(means)
        self.constant = base + by_output(means * (summaries["n_splits"] == 0))
        # Rounding errors in a sum over the trees grow like a random walk.
        growth = 1 + math.sqrt(summaries.size / self.n_outputs) / 4
        self.magnitude = (abs(base) + by_output(summaries["largest_leaf"])) * growth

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
