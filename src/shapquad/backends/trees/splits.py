"""The flat form in which the loops read trees: a list of splits, parents first, left before right.

Leaves are folded into their splits. A split with one leaf is turned so that the leaf is on its
right, and a subtree whose leaves all hold the same value counts as a leaf.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Bools, Floats, Ints, Whole
from shapquad.backends.compiling import compiled

SPLIT = np.dtype(
    [
        ("share", "f8"),  # the share of an absent player's weight that goes left
        ("left_value", "f8"),  # a leaf's value, or 0 on a side that has a subtree
        ("right_value", "f8"),
        ("condition", "u4"),  # which routed bit it reads
        ("player", "i4"),
        ("output", "i4"),
        ("depth", "u4"),  # 0 at a root
        ("earlier", "u4"),  # 1 + the depth of the nearest split above on the same player, or 0
        ("n_players", "i4"),  # distinct players on the path from the root, its own included
        ("most_players", "i4"),  # the highest n_players in its subtree
        ("size", "i4"),  # splits in its subtree, itself included
        ("up", "i4"),  # how far back in the list its parent is
        ("path_bits", "i4"),  # bits that the path above takes in a table's pattern
        ("n_conditions", "i4"),  # at a root, the distinct conditions in its tree
        ("turned", "u1"),  # 1 if rows go left when the bit is clear
        ("is_right", "u1"),  # 1 if it is its parent's right child
        ("n_subtrees", "u1"),  # children that are not leaves
    ],
    align=True,
)
Splits: TypeAlias = NDArray[Any]


@compiled
def flatten(
    tree_starts: Ints,
    tree_output: Ints,
    left: Ints,
    right: Ints,
    cover: Floats,
    condition: Ints,
    player: Ints,
    value: Floats,
    is_constant: Bools,
    scratch: Ints,
    splits: Splits,
    base_value: Floats,
    constants: Floats,
) -> int:
    """Write the trees to `splits`, leaving `link` to fill in what depends on paths.

    Adds each tree's mean to `base_value`, and the trees that have no split to `constants`. Returns
    the number of splits. `value` is overwritten; `scratch` is (3, nodes of the largest tree).
    """
    n_splits = 0
    for tree in range(len(tree_output)):
        first = tree_starts[tree]
        n_reached, scratch[0, 0] = 1, first
        for position in range(tree_starts[tree + 1] - first):
            if position < n_reached and left[scratch[0, position]] >= 0:
                scratch[0, n_reached] = first + left[scratch[0, position]]
                scratch[0, n_reached + 1] = first + right[scratch[0, position]]
                n_reached += 2
        for position in range(n_reached - 1, -1, -1):
            node = scratch[0, position]
            is_constant[node] = left[node] < 0
            if left[node] >= 0:
                low, high = first + left[node], first + right[node]
                gap = value[low] - value[high]
                is_constant[node] = is_constant[low] & is_constant[high] & (gap == 0.0)
                total = cover[low] + cover[high]
                value[node] = value[high] + gap * (cover[low] / total if total > 0.0 else 0.5)
        base_value[tree_output[tree]] += value[first]
        if is_constant[first]:
            constants[tree_output[tree]] += value[first]
            continue

        # A stack of (node, depth, is_right).
        n_pending, scratch[0, 0], scratch[1, 0], scratch[2, 0] = 1, first, 0, 0
        while n_pending:
            n_pending -= 1
            node, split = scratch[0, n_pending], splits[n_splits]
            n_splits += 1
            low, high = first + left[node], first + right[node]
            split.turned = is_constant[low] > is_constant[high]
            if split.turned:
                low, high = high, low
            total = cover[low] + cover[high]
            split.share = cover[low] / total if total > 0.0 else 0.5
            split.left_value = value[low] * is_constant[low]
            split.right_value = value[high] * is_constant[high]
            split.n_subtrees = 2 - is_constant[low] - is_constant[high]
            split.condition, split.player = condition[node], player[node]
            split.depth, split.is_right = scratch[1, n_pending], scratch[2, n_pending]
            split.output = tree_output[tree]
            for is_right in range(split.n_subtrees - 1, -1, -1):
                scratch[0, n_pending] = high if is_right else low
                scratch[1, n_pending], scratch[2, n_pending] = split.depth + 1, is_right
                n_pending += 1
    return n_splits


@compiled
def link(splits: Splits, path: Ints, last_depth: Ints, last_tree: Ints) -> None:
    """Fill in the fields that depend on a split's path or subtree.

    `path` is (2, deepest path + 1) scratch. `last_depth` holds a 0 for each player, and
    `last_tree` a -1 for each condition.
    """
    n_open: Whole = 0
    for position in range(len(splits) + 1):
        depth = np.int64(splits[position].depth) if position < len(splits) else 0
        while n_open > depth:
            n_open -= 1
            closed = splits[path[0, n_open]]
            closed.size = position - path[0, n_open]
            last_depth[closed.player] = closed.earlier
            parent = splits[path[0, n_open] - closed.up]
            if closed.most_players > parent.most_players:
                parent.most_players = closed.most_players
        if position == len(splits):
            break
        split = splits[position]
        split.earlier = last_depth[split.player]
        split.up = split.path_bits = split.n_conditions = 0
        last_depth[split.player], path[0, depth], n_open = depth + 1, position, depth + 1
        split.n_players, inherits_leaf = split.earlier == 0, False
        if depth:
            split.up = position - path[0, depth - 1]
            parent = splits[path[0, depth - 1]]
            split.n_players += parent.n_players
            # Edges on one player share a bit, down to the first leaf that the piece inherits.
            inherits_leaf = (path[1, depth - 1] != 0) & (split.is_right == 0)
            split.path_bits = parent.path_bits + 1 if inherits_leaf else parent.n_players
        path[1, depth] = inherits_leaf | (split.right_value != 0.0)
        split.most_players = split.n_players
        splits[path[0, 0]].n_conditions += last_tree[split.condition] != path[0, 0]
        last_tree[split.condition] = path[0, 0]


@compiled
def edge_shares(splits: Splits, shares: Floats, path_z: Floats, z: Floats) -> None:
    """Write z, the product of the shares of a split's player's earlier edges, for each split.

    `shares` are the splits' left shares, and `path_z` is (2, deepest path + 2).
    """
    # path_z[0, k] is the product down to the edge that the path takes below depth k - 1, and
    # path_z[1, k] the same for the right edge, which waits until the left subtree is done.
    path_z[0, 0] = 1.0
    for position in range(len(splits)):
        split = splits[position]
        path_z[0, split.depth] = path_z[split.is_right, split.depth]
        z[position] = path_z[0, split.earlier]
        path_z[0, split.depth + 1] = z[position] * shares[position]
        path_z[1, split.depth + 1] = z[position] * (1.0 - shares[position])


@compiled
def list_other_players(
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
