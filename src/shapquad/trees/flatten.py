"""The flat form in which the loops read trees: a list of splits, parents first, left before right.

Leaves are folded into their splits. A split with one leaf has its children swapped if necessary, so
that the leaf is on its right. A subtree whose leaves all hold the same value counts as a leaf.
"""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints, Whole, runs_within, starts_of
from shapquad.budgets import CACHE_BYTES
from shapquad.core.threads import run_tasks
from shapquad.jit.compiling import compiled, inlined
from shapquad.memory import require_memory
from shapquad.models.trees import TreeEnsemble

SPLIT = np.dtype(
    [
        ("share", "f8"),  # the share of an absent player's weight that goes left
        ("left_value", "f8"),  # a leaf's value, or 0 on a side that has a subtree
        ("right_value", "f8"),
        ("condition", "u4"),  # its position in the forest's conditions
        ("player", "i4"),
        ("output", "i4"),
        ("depth", "u4"),  # 0 at a root
        ("earlier", "u4"),  # 1 + the depth of the nearest split above on the same player, or 0
        ("n_players", "i4"),  # distinct players on the path from the root, its own included
        ("most_players", "i4"),  # the highest n_players in its subtree
        ("size", "i4"),  # splits in its subtree, itself included
        ("to_parent", "i4"),  # how far back in the forest its parent is
        ("n_bits", "u1"),  # in the pattern of the piece rooted here, or MOST_BITS + 1 if more
        ("is_swapped", "u1"),  # 1 if rows that the condition sends left go right
        ("is_right", "u1"),  # 1 if it is its parent's right child
        ("n_subtrees", "u1"),  # children that are not leaves
    ],
    align=True,
)
Splits: TypeAlias = NDArray[Any]
# What `_flatten` reports for each tree.
_SUMMARY = np.dtype([("mean", "f8"), ("largest_leaf", "f8"), ("n_splits", "i8")])
# Its scratch for each node. The last three fields apply only to a node that becomes a split.
_NOTE = np.dtype(
    [("mean", "f8"), ("size", "i4"), ("position", "u4"), ("to_parent", "i4"), ("depth", "u4")]
)
MOST_BITS = 16  # of a table's pattern, which is a uint16
# A task's splits, half as many as its nodes, are still in the cache when they are linked.
_NODES_PER_TASK = 2 * CACHE_BYTES // SPLIT.itemsize
# A split is held in the forest and in a plan's pieces, and a walk adds four numbers to it.
_BYTES_PER_SPLIT = 2 * SPLIT.itemsize + 32


class _NodeArrays(NamedTuple):
    """A `TreeEnsemble`'s arrays, with the number of each split's condition."""

    left: Ints
    right: Ints
    feature: Ints
    condition: Ints
    cover: Floats
    value: Floats


def flatten_trees(
    trees: TreeEnsemble,
    condition: Ints,
    players: Ints,
    n_players: int,
    enough_bytes: float,
    is_centred: bool,
) -> tuple[Splits, NDArray[Any]]:
    """All trees' splits for each column of the leaves in turn, and (columns, trees) summaries.

    Once the splits take `enough_bytes`, the remaining columns are left out. If `is_centred`, each
    tree's mean is taken off its leaves.
    """
    nodes = _NodeArrays(trees.left, trees.right, trees.feature, condition, trees.cover, trees.value)
    sizes = np.diff(trees.tree_starts)
    runs, room = list(runs_within(sizes, _NODES_PER_TASK)), starts_of(sizes // 2)
    summaries = np.empty((trees.value.shape[1], trees.n_trees), _SUMMARY)

    def flatten_run(column: int, splits: Splits, run: slice) -> Splits:
        own, largest = splits[room[run.start] : room[run.stop]], sizes[run].max()
        starts, outputs = trees.tree_starts[run.start :], trees.tree_output[run]
        scratch = np.empty(largest, np.uint32), np.empty(largest, _NOTE)
        given = nodes, starts, outputs, players, column, is_centred
        n_splits = _flatten(*given, *scratch, own, summaries[column, run])
        path, seen = np.empty((3, largest), np.int64), np.empty(MOST_BITS + 1, np.int64)
        _link(own[:n_splits], path, np.zeros(n_players, np.int64), seen)
        return own[:n_splits]

    # Constant subtrees leave gaps after the runs. Closing them in place needs no second copy.
    splits, n_kept, n_checked = np.empty(0, SPLIT), 0, 0
    for column in range(len(summaries)):
        if n_kept * SPLIT.itemsize >= enough_bytes:
            summaries = summaries[:column]
            break
        if (n_needed := n_kept + room[-1]) > 2 * n_checked:  # the last check left room to double
            n_checked = n_needed
            require_memory(
                n_needed * _BYTES_PER_SPLIT, "Laying out these trees", "Use fewer or smaller trees"
            )
        if n_kept:
            splits.resize(n_needed, refcheck=False)
        else:  # unlike `resize`, this does not write zeros
            splits = np.empty(n_needed, SPLIT)
        for part in run_tasks(partial(flatten_run, column, splits[n_kept:]), runs):
            splits[n_kept : n_kept + len(part)].view(np.uint64)[:] = part.view(np.uint64)
            n_kept += len(part)
    splits.resize(n_kept, refcheck=False)
    return splits, summaries


@inlined
def _share(cover: float, other_cover: float) -> float:
    total = cover + other_cover
    return cover / total if total > 0.0 else 0.5


@compiled
def _flatten(
    nodes: _NodeArrays,
    tree_starts: Ints,
    tree_output: Ints,
    players: Ints,
    column: int,
    is_centred: bool,
    queue: Ints,
    notes: NDArray[Any],
    splits: Splits,
    summaries: NDArray[Any],
) -> int:
    """Write the trees to `splits`, leaving `_link` to fill in what depends on the players above.

    Their leaves hold `column` of the values. Returns the number of splits. `queue` and `notes` are
    scratch for the nodes of the largest tree. Tree shapes are unpredictable, so it avoids branches.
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
        root.position, root.to_parent, root.depth = n_splits, 0, 0
        n_splits, centre = n_splits + root.size, root.mean if is_centred else 0.0

        for turn in range(n_listed):
            note, at = notes[queue[turn]], first + queue[turn]
            if note.size == 0:
                continue
            split = splits[note.position]
            low, high = np.uint64(nodes.left[at]), np.uint64(nodes.right[at])
            split.is_swapped = (notes[low].size == 0) & (notes[high].size > 0)
            swap = (low ^ high) * split.is_swapped
            low, high = low ^ swap, high ^ swap
            left, right = notes[low], notes[high]
            split.share = _share(nodes.cover[first + low], nodes.cover[first + high])
            split.left_value = (left.mean - centre) * (left.size == 0)
            split.right_value = (right.mean - centre) * (right.size == 0)
            split.n_subtrees = np.int64(left.size > 0) + (right.size > 0)
            split.condition, split.player = nodes.condition[at], players[nodes.feature[at]]
            split.output = tree_output[tree] + column
            split.size, split.depth, split.to_parent = note.size, note.depth, note.to_parent
            split.is_right = note.to_parent > 1
            left.to_parent, right.to_parent = 1, 1 + left.size
            left.position, right.position = (
                note.position + left.to_parent,
                note.position + right.to_parent,
            )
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
def _link(splits: Splits, path: Ints, last_depth: Ints, seen: Ints) -> None:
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
            parent = splits[path[0, n_open] - closed.to_parent]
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
