"""Cutting trees into pieces that add up to them.

A piece is a subtree with the path that leads to it, and is a tree in its own right. Whatever else
branches off that path becomes a leaf worth 0, except that a real leaf stays with the first piece
below its split. Small pieces can be looked up in tables, and shallow ones need fewer nodes.
"""

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.jit.compiling import compiled
from shapquad.trees.splits import Splits


@compiled
def choose_pieces(splits: Splits, cost: Floats, is_root: Bools) -> None:
    """Cut trees into their cheapest pieces, given the `cost` of the piece rooted at each split.

    `cost` is overwritten.
    """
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
def copy_pieces(splits: Splits, roots: Ints, starts: Ints, pieces: Splits) -> None:
    """Write the piece rooted at `roots[i]` to `pieces`, from `starts[i]` on."""
    for piece in range(len(roots)):
        child, first = roots[piece], starts[piece]
        depth = np.int64(splits[child].depth)
        for offset in range(splits[child].size):
            pieces[first + depth + offset] = splits[child + offset]
        keeps_leaves = True
        for level in range(depth - 1, -1, -1):
            pieces[first + level + 1].is_right = 0
            pieces[first + level] = splits[child - splits[child].up]
            above = pieces[first + level]
            if splits[child].is_right:
                above.turned, above.share, keeps_leaves = 1 - above.turned, 1.0 - above.share, False
            above.n_subtrees, above.right_value = 1, above.right_value * keeps_leaves
            above.most_players = splits[roots[piece]].most_players
            child -= splits[child].up
