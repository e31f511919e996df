"""From a `TreeEnsemble`'s nodes to the conditions and splits that the compiled loops read."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Bools, Ints, runs_within, starts_of
from shapquad.core.threads import (
    run_tasks,
)
from shapquad.memory import require_memory
from shapquad.models.trees import LEAF, TreeEnsemble
from shapquad.trees.routing import CONDITION, RECENT_BITS, Conditions, number_conditions
from shapquad.trees.splits import MOST_BITS, NOTE, SPLIT, SUMMARY, Nodes, Splits, flatten, link

_NODES_PER_TASK = 2**15  # whose splits, 1 MB, are still in the cache when they are linked
# A split is held in the forest and in a plan's pieces, and a walk adds three numbers to it.
_BYTES_PER_SPLIT = 2 * SPLIT.itemsize + 24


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


def distinct_conditions(trees: TreeEnsemble) -> tuple[Conditions, Ints]:
    """The conditions, and the position among them of each node that is a split."""
    is_split = trees.left != LEAF
    conditions = conditions_of(trees, is_split)
    of_split, distinct = np.empty((2, len(conditions)), np.int32)
    recent = np.full(2**RECENT_BITS, -1, np.int32)
    n_distinct = number_conditions(conditions, trees.categories.words, recent, of_split, distinct)
    distinct = distinct[:n_distinct]
    if len(trees.categories.nodes):  # by column, so that its codes are worked out once
        order = np.argsort(conditions["column"][distinct], kind="stable")
        distinct, of_split[:] = distinct[order], np.argsort(order)[of_split]
    of_node = np.empty(len(is_split), np.int32)
    of_node[is_split] = of_split
    return conditions.take(distinct), of_node


def flatten_trees(
    trees: TreeEnsemble,
    condition: Ints,
    players: Ints,
    n_players: int,
    enough_bytes: float,
) -> tuple[Splits, NDArray[Any]]:
    """All trees' splits for each column of the leaves in turn, and (columns, trees) summaries.

    The columns that are left once the splits take `enough_bytes` are left out.
    """
    nodes = Nodes(trees.left, trees.right, trees.feature, condition, trees.cover, trees.value)
    sizes = np.diff(trees.tree_starts)
    runs, room = list(runs_within(sizes, _NODES_PER_TASK)), starts_of(sizes // 2)
    summaries = np.empty((trees.value.shape[1], trees.n_trees), SUMMARY)

    def flatten_run(column: int, splits: Splits, run: slice) -> Splits:
        own, largest = splits[room[run.start] : room[run.stop]], sizes[run].max()
        n_splits = flatten(
            nodes,
            trees.tree_starts[run.start :],
            trees.tree_output[run],
            players,
            column,
            np.empty(largest, np.uint32),
            np.empty(largest, NOTE),
            own,
            summaries[column, run],
        )
        path, seen = np.empty((3, largest), np.int64), np.empty(MOST_BITS + 1, np.int64)
        link(own[:n_splits], path, np.zeros(n_players, np.int64), seen)
        return own[:n_splits]

    # Constant subtrees leave gaps after the runs. Closing them in place needs no second copy.
    splits, n_kept, n_checked = np.empty(0, SPLIT), 0, 0
    for column in range(len(summaries)):
        if n_kept * SPLIT.itemsize >= enough_bytes:
            summaries = summaries[:column]
            break
        if (n_needed := n_kept + room[-1]) > 2 * n_checked:  # the plan's room covers a doubling
            n_checked = n_needed
            require_memory(
                n_needed * _BYTES_PER_SPLIT, "Laying out these trees", "Use fewer or smaller trees"
            )
        if n_kept:
            splits.resize(n_needed, refcheck=False)
        else:  # which, unlike growing, does not write zeros
            splits = np.empty(n_needed, SPLIT)
        for part in run_tasks(partial(flatten_run, column, splits[n_kept:]), runs):
            splits[n_kept : n_kept + len(part)].view(np.uint64)[:] = part.view(np.uint64)
            n_kept += len(part)
    splits.resize(n_kept, refcheck=False)
    return splits, summaries
