"""A tree ensemble laid out for the compiled loops, and the pieces that are cut from it.

A piece is a subtree with the path that leads to it, and is a tree in its own right. Whatever else
branches off that path becomes a leaf worth 0, except that a real leaf stays with the first piece
below its split. The pieces then add up to the tree. Small pieces can be looked up in tables, and
shallow ones need fewer quadrature nodes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shapquad.arrays import Bools, Floats, FloatType, Ints, runs_within, starts_of
from shapquad.core.subsets import distinct_subsets, find_subsets
from shapquad.indices import Index
from shapquad.jit.compiling import compiled
from shapquad.lazy import cached_property
from shapquad.models.trees import TreeEnsemble
from shapquad.trees.flatten import SPLIT, Splits, flatten_trees
from shapquad.trees.route import Conditions, category_words, distinct_conditions
from shapquad.trees.soft_tree import magnification
from shapquad.trees.terms import (
    TERMS_AT_ONCE,
    SplitTerms,
    count_terms,
    most_terms,
    piece_sizes,
    require_room_for_terms,
)

# Leaves of these sizes leave float32 room for their products with small chances and large factors.
_FLOAT32_LEAVES = 1e-9, 1e25
# Up to pairs, an index that magnifies rounding this much keeps float32's errors below 1e-6 of the
# largest value, on paths of up to 300 splits. Higher orders, and more lopsided indices, do not.
_FLOAT32_GAIN = 16
# Float32 errs by up to about 1e-7 of the trees' largest leaves, added in squares, whether or not a
# row reaches them. That is within 1e-6 of a value that is at least this share of those leaves.
_FLOAT32_LEAST_VALUE = 0.1
_ROWS_TO_SCAN_AT_ONCE = 64  # most results show such a value in their first rows


class Forest:
    """One scalar tree for each tree and output, as one list of splits.

    Attributes:
        conditions, words: The distinct conditions and their sets of categories, for `route_blocks`.
        width: How many columns of the leaves it holds. It stops adding columns at `enough_bytes`.
        roots: Where each tree that has a split starts.
        mean: Each output's expected value under the covers.
        constant: What each output has beside its splits' leaves.
        magnitude: The size of each output's rounding errors, in units of the float's epsilon.
    """

    def __init__(
        self,
        trees: TreeEnsemble,
        players: Ints,
        n_players: int,
        numbered: tuple[Conditions, Ints] | None = None,
        enough_bytes: float = math.inf,
        dtype: FloatType = np.float64,
    ) -> None:
        """`numbered` is the trees' `distinct_conditions`, if the caller has them.

        For a `dtype` of float32, each tree's mean is moved from its leaves to `constant`, or else
        leaves such as 1,000 and 1,001 would lose their difference.
        """
        self.words = category_words(trees)
        self._subsets: dict[int, Ints] = {}
        self.conditions, numbers = numbered or distinct_conditions(trees)
        is_centred, given = dtype == np.float32, (trees, numbers, players, n_players)
        self.splits, summaries = flatten_trees(*given, enough_bytes, is_centred)
        self.n_players, self.width = n_players, len(summaries)
        self.n_outputs = trees.n_outputs - trees.value.shape[1] + self.width
        sizes = summaries["n_splits"].ravel()
        self.roots: Ints = starts_of(sizes[sizes > 0])[:-1]

        def by_output(by_tree: Floats) -> Floats:
            outputs = trees.tree_output + np.arange(len(by_tree))[:, None]
            return np.bincount(outputs.ravel(), by_tree.ravel(), self.n_outputs).astype(np.float64)

        base, means = trees.base_value[: self.n_outputs], summaries["mean"]
        self.mean = base + by_output(means)
        self.constant = base + by_output(means * (is_centred | (summaries["n_splits"] == 0)))
        # Rounding errors in a sum over the trees grow like a random walk.
        growth = 1 + math.sqrt(summaries.size / self.n_outputs) / 4
        leaves = by_output(summaries["largest_leaf"])
        self.magnitude, (least, most) = (abs(base) + leaves) * growth, _FLOAT32_LEAVES
        is_in_range = is_centred and ((leaves == 0) | (least < leaves) & (leaves < most)).all()
        self._allows_float32 = bool(is_in_range)

    def float_type(self, index: Index, order: int) -> FloatType:
        """float32 where it was asked for and is accurate enough, and otherwise float64."""
        is_safe = self._allows_float32 and order <= 2 and magnification(index) <= _FLOAT32_GAIN
        return np.float32 if is_safe else np.float64

    def solve_accurately(self, solve: Callable[[FloatType], Floats], dtype: FloatType) -> Floats:
        """`solve(dtype)` or, if those values are lost in float32's rounding, `solve(np.float64)`.

        They are if a rare leaf, such as an outlier's, is far larger than those the rows reach.
        """
        values = solve(dtype)
        if dtype == np.float64 or not values.size:
            return values
        least, size = _FLOAT32_LEAST_VALUE * self._size_of_leaves, _ROWS_TO_SCAN_AT_ONCE
        parts = (values[first : first + size] for first in range(0, len(values), size))
        return values if any(abs(part).max() >= least for part in parts) else solve(np.float64)

    @cached_property
    def _size_of_leaves(self) -> float:
        """The root of the sum of each tree's largest squared leaf, for the largest output."""
        leaves = np.maximum(abs(self.splits["left_value"]), abs(self.splits["right_value"]))
        squares = np.maximum.reduceat(leaves, self.roots) ** 2
        return math.sqrt(np.bincount(self.splits["output"][self.roots], squares).max(initial=0))

    @cached_property
    def most_players(self) -> int:
        """The most distinct players on any path."""
        return int(self.splits["most_players"][self.roots].max(initial=0))

    @cached_property
    def depth(self) -> int:
        """The depth of the deepest split."""
        return int(self.splits["depth"].max(initial=0))

    def stack_bytes(self, lanes: int) -> int:
        """The stack of the deepest walk: two slots a level, each of players / 2 nodes."""
        return 8 * lanes * self.depth * self.most_players

    def cut(self, roots: Ints) -> Pieces:
        """The pieces rooted at these splits."""
        starts = starts_of(piece_sizes(self.splits.take(roots)))
        splits = np.empty(starts[-1], SPLIT)
        _copy_pieces(self.splits, roots, starts, splits)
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
        require_room_for_terms(min(n_terms, math.comb(len(self.subsets(1)), order)), order)
        sizes = most_terms(self.splits, order)
        must_be_cut = (sizes > TERMS_AT_ONCE) & (self.splits["n_subtrees"] > 0)
        roots = np.flatnonzero(cheapest_cut(self.splits, np.where(must_be_cut, np.inf, 0.0)))
        found: list[Ints] = [np.zeros((0, order), np.int64)]
        for run in runs_within(sizes[roots], TERMS_AT_ONCE):
            found.append(SplitTerms.of(self.cut(roots[run]).splits, order, self.n_players).players)
            if sum(map(len, found)) > 2 * len(found[0]) or run.stop == len(roots):
                found = [distinct_subsets(np.concatenate(found), self.n_players)]
        return found[0]

    def targets(self, splits: Splits, terms: SplitTerms) -> Ints:
        """Each term's position in a row of results, a flattened (subsets, outputs)."""
        listed = self.subsets(terms.players.shape[1])
        outputs = np.repeat(splits["output"], np.diff(terms.starts)) if self.n_outputs > 1 else 0
        return find_subsets(listed, terms.players, self.n_players) * self.n_outputs + outputs


@dataclass(frozen=True, eq=False)
class Pieces:
    """Pieces end to end. On a piece's path, `size`, `to_parent` and `n_bits` must not be read."""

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
        """For each split, z: the product of the shares of its player's earlier edges."""
        z = np.empty(len(shares))
        _edge_shares(self.splits, shares, np.empty((2, self.n_levels)), z)
        return z


@compiled
def _edge_shares(splits: Splits, shares: Floats, path_z: Floats, z: Floats) -> None:
    # path_z[0, k] is the product down to the edge that the path takes below depth k - 1, and
    # path_z[1, k] the same for the right edge, which waits until the left subtree is done.
    path_z[0, 0] = 1.0
    for position in range(len(splits)):
        split = splits[position]
        path_z[0, split.depth] = path_z[split.is_right, split.depth]
        z[position] = path_z[0, split.earlier]
        path_z[0, split.depth + 1] = z[position] * shares[position]
        path_z[1, split.depth + 1] = z[position] * (1.0 - shares[position])


def cheapest_cut(splits: Splits, cost: Floats) -> Bools:
    """The roots of the cheapest pieces. `cost` has one for each possible root, and is used up."""
    is_root = np.empty(len(splits), np.bool_)
    _choose_pieces(splits, cost, is_root)
    return is_root


@compiled
def _choose_pieces(splits: Splits, cost: Floats, is_root: Bools) -> None:
    for position in range(len(splits) - 1, -1, -1):
        n_subtrees = splits[position].n_subtrees
        apart = cost[position + 1] if n_subtrees else np.inf
        if n_subtrees == 2:
            apart += cost[position + 1 + splits[position + 1].size]
        is_root[position] = cost[position] <= apart
        if apart < cost[position]:
            cost[position] = apart
    covered_to = 0
    for position in range(len(splits)):
        is_root[position] &= position >= covered_to
        if is_root[position]:
            covered_to = position + splits[position].size


@compiled
def _copy_pieces(splits: Splits, roots: Ints, starts: Ints, pieces: Splits) -> None:
    """Write the piece rooted at `roots[i]` to `pieces`, from `starts[i]` on."""
    for piece in range(len(roots)):
        child, first = roots[piece], starts[piece]
        depth = np.int64(splits[child].depth)
        for offset in range(splits[child].size):
            pieces[first + depth + offset] = splits[child + offset]
        keeps_leaves = True
        for level in range(depth - 1, -1, -1):
            pieces[first + level + 1].is_right = 0
            pieces[first + level] = splits[child - splits[child].to_parent]
            above = pieces[first + level]
            if splits[child].is_right:
                above.is_swapped, above.share = 1 - above.is_swapped, 1.0 - above.share
                keeps_leaves = False
            above.n_subtrees, above.right_value = 1, above.right_value * keeps_leaves
            above.most_players = splits[roots[piece]].most_players
            child -= splits[child].to_parent
