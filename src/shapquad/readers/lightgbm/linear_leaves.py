"""LightGBM's `linear_tree`, whose leaves give their plain values if one of their features is NaN.

The model is the plain trees, plus trees of what the leaves' constants add to them, plus x_j times
trees of x_j's slopes. All but the plain trees have further splits, which *ask* for NaN and give 0.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.models.slopes import VaryingSlope
from shapquad.models.sums import FormSum, SumPart
from shapquad.models.trees import LEAF, TreeEnsemble
from shapquad.readers.common.linked_nodes import LinkedNodes
from shapquad.readers.common.refusals import check
from shapquad.readers.lightgbm.nodes import ModelText, Treatment, field_numbers


def with_linear_leaves(
    text: ModelText, trees: TreeEnsemble, sources: Ints, treatments: Ints
) -> FormSum:
    """The whole model, from what `read_trees` gives, on the same columns."""
    leaves, sizes = np.flatnonzero(trees.left == LEAF), np.diff(trees.tree_starts)
    fields, n_leaves = [_linear_fields(tree) for tree in text.trees], (sizes + 1) // 2
    constants = field_numbers(fields, "leaf_const", n_leaves, np.float64) / text.n_averaged
    n_slopes = field_numbers(fields, "num_features", n_leaves, np.int32)
    check(n_slopes >= 0, "a leaf has a negative number of features")
    tree_of_node = np.repeat(np.arange(trees.n_trees), sizes)
    in_tree = np.bincount(tree_of_node[leaves], n_slopes).astype(np.int64)
    inputs = field_numbers(fields, "leaf_features", in_tree, np.int32)
    slopes = field_numbers(fields, "leaf_coeff", in_tree, np.float64) / text.n_averaged
    check((inputs >= 0) & (inputs < text.n_inputs), "a leaf reads a feature that does not exist")
    leaf = np.repeat(leaves, n_slopes)

    plain = np.full(text.n_inputs, -1)
    plain[sources[treatments == Treatment.PLAIN]] = np.flatnonzero(treatments == Treatment.PLAIN)
    column, gate = plain[inputs], len(sources)
    check(column >= 0, "a leaf reads a feature that no split reads as a number")

    first = trees.tree_starts[tree_of_node]
    left, right = (np.where(trees.left == LEAF, LEAF, first + c) for c in (trees.left, trees.right))
    own = LinkedNodes(
        left, right, trees.feature, trees.threshold, trees.missing_left, trees.categories
    )
    nodes, gates = _with_asks(own, trees.tree_starts, *_asks(own, leaf, column), gate)

    def part(kept: Ints, roots: Ints, at: Ints, values: Floats) -> tuple[TreeEnsemble, Ints]:
        value = np.bincount(at, values, len(nodes.left)).astype(np.float64)
        base_value = np.zeros(trees.n_outputs if trees.has_output_axis else ())
        return nodes.trees(roots[kept], value, trees.tree_output[kept], base_value)

    identity, every_column = np.eye(trees.n_outputs), np.arange(len(sources))
    added = part(
        np.arange(trees.n_trees), nodes.right[gates], leaves, constants - trees.value[leaves, 0]
    )
    parts = [SumPart(trees, every_column, identity), SumPart(*added, identity)]
    for factor in np.unique(column):
        at, own_slopes = leaf[column == factor], slopes[column == factor]
        gated, columns = part(np.unique(tree_of_node[at]), gates, at, own_slopes)
        slope = VaryingSlope(gated, np.append(columns[:-1], factor), len(sources))
        parts.append(SumPart(slope, every_column, identity))  # which copies no rows
    return FormSum(tuple(parts), len(sources), trees.has_output_axis)


def _linear_fields(tree: dict[str, str]) -> dict[str, str]:
    """With single spaces between the numbers. Training may have added trees that are not linear."""
    if not int(tree.get("is_linear", 0)):
        none = " ".join("0" * int(tree["num_leaves"]))
        return {"leaf_const": tree["leaf_value"], "num_features": none}
    names = "leaf_const", "num_features", "leaf_features", "leaf_coeff"
    return {name: " ".join(filter(None, tree[name].split(" "))) for name in names}


def _asks(nodes: LinkedNodes, leaves: Ints, columns: Ints) -> tuple[Ints, Ints]:
    """The nodes to put an ask before, ascending, and the column of each.

    Two siblings that would ask for the same column leave that to their parent. A leaf's features
    are mostly those on its path, so most asks end up before the first split on their column. Only
    a leaf beside a subtree keeps one, or else a piece of that subtree would inherit the leaf, and
    its table would need a bit for each split in place of one for each feature.
    """
    splits, parents = np.flatnonzero(nodes.left != LEAF), np.full(len(nodes.left), -1)
    parents[nodes.left[splits]] = parents[nodes.right[splits]] = splits
    width = columns.max(initial=0) + 1
    asks = np.unique(leaves * width + columns)
    own, firsts = np.unique(asks // width, return_index=True)
    kept = asks[firsts[np.isin(parents[own], parents[splits])]]
    while True:
        above = parents[asks // width] * width + asks % width
        _, kinds, counts = np.unique(above, return_inverse=True, return_counts=True)
        if not (is_shared := (counts[kinds] > 1) & (above >= 0)).any():
            return np.divmod(np.union1d(asks, kept), width)
        asks = np.unique(np.where(is_shared, above, asks))


def _with_asks(
    nodes: LinkedNodes, tree_starts: Ints, places: Ints, columns: Ints, gate: int
) -> tuple[LinkedNodes, Ints]:
    """Puts each ask before its place, and a split on the column `gate` before each tree.

    Returns the nodes, and the gates among them. NaN and a closed gate lead to one further leaf.
    """
    n_old, n_asked, n_trees = len(nodes.left), len(places), len(tree_starts) - 1
    asks, gates = n_old + np.arange(n_asked), n_old + n_asked + np.arange(n_trees)
    chained, firsts, lengths = np.unique(places, return_index=True, return_counts=True)
    closed, entry, onward = gates[-1] + 1, np.arange(n_old), asks + 1
    entry[chained], onward[firsts + lengths - 1] = asks[firsts], chained

    def joined(old: Any, at_asks: object, at_gates: object, at_leaf: int = 0) -> Any:
        added = (n_asked, at_asks), (n_trees, at_gates), (1, at_leaf)
        return np.concatenate([old, *(np.full(n, fill, old.dtype) for n, fill in added)])

    is_leaf = nodes.left == LEAF
    longer = replace(
        nodes,
        left=joined(np.where(is_leaf, LEAF, entry[nodes.left]), onward, closed, LEAF),
        right=joined(entry[nodes.right], closed, entry[tree_starts[:-1]]),
        feature=joined(nodes.feature, columns, gate),
        threshold=joined(nodes.threshold, np.inf, 0.5),
        missing_left=joined(nodes.missing_left, False, False),
    )
    return longer, gates
