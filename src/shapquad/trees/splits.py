"""The flat form in which the loops read trees: a list of splits, parents first, left before right.

Leaves are folded into their splits. A split with one leaf is turned so that the leaf is on its
right, and a subtree whose leaves all hold the same value counts as a leaf.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints, Whole
from shapquad.jit.compiling import compiled, inlined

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
        ("n_bits", "u1"),  # in the pattern of the piece rooted here, or MOST_BITS + 1 if more
        ("turned", "u1"),  # 1 if rows go left when the bit is clear
        ("is_right", "u1"),  # 1 if it is its parent's right child
        ("n_subtrees", "u1"),  # children that are not leaves
    ],
    align=True,
)
Splits: TypeAlias = NDArray[Any]
# What `flatten` learns of a whole tree.
SUMMARY = np.dtype([("mean", "f8"), ("largest_leaf", "f8"), ("n_splits", "i8")])
# What it notes of each node meanwhile. The last three are the node's as a split, if it is one.
NOTE = np.dtype([("mean", "f8"), ("size", "i4"), ("position", "u4"), ("up", "i4"), ("depth", "u4")])
MOST_BITS = 16  # of a table's pattern, which is a uint16


class Nodes(NamedTuple):
    """A `TreeEnsemble`'s arrays, with the number of each split's condition."""

    left: Ints
    right: Ints
    feature: Ints
    condition: Ints
    cover: Floats
    value: Floats


@inlined
def _share(cover: float, other_cover: float) -> float:
    total = cover + other_cover
    return cover / total if total > 0.0 else 0.5


@compiled
def flatten(
    nodes: Nodes,
    tree_starts: Ints,
    tree_output: Ints,
    players: Ints,
    column: int,
    queue: Ints,
    notes: NDArray[Any],
    splits: Splits,
    summaries: NDArray[Any],
) -> int:
    """Write the trees to `splits`, leaving `link` to fill in what depends on the players above.

    Their leaves hold `column` of the values. Returns the number of splits. `queue` and `notes` are
    scratch for the nodes of the largest tree. Shapes are random, so the loops seldom branch.
    """
    n_splits = 0
    for tree in range(len(summaries)):
        first, largest = np.uint64(tree_starts[tree]), 0.0
        for node in range(np.uint64(tree_starts[tree + 1]) - first):
            value = nodes.value[first + node, column]
            value = value if nodes.left[first + node] < 0 else 0.0
            notes[node].mean, notes[node].size = value, 0
            largest = abs(value) if abs(value) > largest else largest

        n_listed, n_queued, queue[0] = 0, np.int64(nodes.left[first] >= 0), 0
        while n_listed < n_queued:  # the splits that the root reaches, level by level
            at = first + queue[n_listed]
            for child in (np.uint64(nodes.left[at]), np.uint64(nodes.right[at])):
                queue[n_queued] = child
                n_queued += nodes.left[first + child] >= 0
            n_listed += 1

        for turn in range(n_listed - 1, -1, -1):
            note, at = notes[queue[turn]], first + queue[turn]
            low, high = np.uint64(nodes.left[at]), np.uint64(nodes.right[at])
            gap, below = notes[low].mean - notes[high].mean, notes[low].size + notes[high].size
            share = _share(nodes.cover[first + low], nodes.cover[first + high])
            note.mean = notes[high].mean + gap * share
            note.size = below + ((below > 0) | (gap != 0.0))
        root, summary = notes[0], summaries[tree]
        summary.mean, summary.largest_leaf, summary.n_splits = root.mean, largest, root.size
        root.position, root.up, root.depth = n_splits, 0, 0
        n_splits += root.size

        for turn in range(n_listed):
            note, at = notes[queue[turn]], first + queue[turn]
            if note.size == 0:
                continue
            split = splits[note.position]
            low, high = np.uint64(nodes.left[at]), np.uint64(nodes.right[at])
            split.turned = (notes[low].size == 0) & (notes[high].size > 0)
            swap = (low ^ high) * split.turned
            low, high = low ^ swap, high ^ swap
            left, right = notes[low], notes[high]
            split.share = _share(nodes.cover[first + low], nodes.cover[first + high])
            split.left_value = left.mean * (left.size == 0)
            split.right_value = right.mean * (right.size == 0)
            split.n_subtrees = np.int64(left.size > 0) + (right.size > 0)
            split.condition, split.player = nodes.condition[at], players[nodes.feature[at]]
            split.output = tree_output[tree] + column
            split.size, split.depth, split.up = note.size, note.depth, note.up
            split.is_right = note.up > 1
            left.up, right.up = 1, 1 + left.size
            left.position, right.position = note.position + left.up, note.position + right.up
            left.depth = right.depth = note.depth + 1
    return n_splits


@inlined
def _count_conditions(splits: Splits, root: int, seen: Ints) -> int:
    """A tree's distinct conditions, counted up to the length of `seen`."""
    n_seen = 0
    for position in range(root, root + splits[root].size):
        seen[n_seen], turn = splits[position].condition, 0
        while seen[turn] != seen[n_seen]:
            turn += 1
        n_seen += turn == n_seen
        if n_seen == len(seen):
            break
    return n_seen


@compiled
def link(splits: Splits, path: Ints, last_depth: Ints, seen: Ints) -> None:
    """Fill in the fields that depend on the players and conditions around a split.

    `path` is (3, deepest path + 1) scratch, and `seen` (MOST_BITS + 1,). `last_depth` holds a 0
    for each player.
    """
    n_open: Whole = 0
    for position in range(len(splits) + 1):
        depth = np.int64(splits[position].depth) if position < len(splits) else 0
        while n_open > depth:
            n_open -= 1
            closed = splits[path[0, n_open]]
            last_depth[closed.player] = closed.earlier
            parent = splits[path[0, n_open] - closed.up]
            if closed.most_players > parent.most_players:
                parent.most_players = closed.most_players
        if position == len(splits):
            break
        split = splits[position]
        split.earlier = last_depth[split.player]
        last_depth[split.player], path[0, depth], n_open = depth + 1, position, depth + 1
        split.n_players = split.earlier == 0
        if depth:
            parent = splits[path[0, depth - 1]]
            split.n_players += parent.n_players
            # Edges on one player share a bit, down to the first leaf that the piece inherits.
            inherits_leaf = (path[1, depth - 1] != 0) & (split.is_right == 0)
            path_bits = path[2, depth - 1] + 1 if inherits_leaf else parent.n_players
            n_bits = path_bits + split.size
        else:
            inherits_leaf, path_bits, n_bits = False, 0, _count_conditions(splits, position, seen)
        path[1, depth], path[2, depth] = inherits_leaf | (split.right_value != 0.0), path_bits
        split.n_bits = n_bits if n_bits <= MOST_BITS else MOST_BITS + 1
        split.most_players = split.n_players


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
