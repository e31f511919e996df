"""LightGBM's `linear_tree`: trees of the leaves' constants, plus x_j times trees of x_j's slopes.

If any of a leaf's features is NaN, the leaf gives its plain value in place of its linear model. So
each leaf becomes a chain of splits that ask for NaN, with the linear model at its end.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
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
    is_asked = _may_be_nan(own, leaf, column)
    nodes, gates, ends = _with_chains(
        own, trees.tree_starts, leaf[is_asked], column[is_asked], gate
    )

    def part(kept: Ints, roots: Ints, value: Floats) -> tuple[TreeEnsemble, Ints]:
        base_value = trees.base_value if trees.has_output_axis else 0.0
        return nodes.trees(roots[kept], value, trees.tree_output[kept], base_value)

    value = np.zeros(len(nodes.left))
    value[leaves] = trees.value[leaves, 0]
    value[ends[leaves]] = constants
    identity = np.eye(trees.n_outputs)
    parts = [SumPart(*part(np.arange(trees.n_trees), nodes.right[gates], value), identity)]
    for factor in np.unique(column):
        is_own = column == factor
        value = np.zeros(len(nodes.left))
        np.add.at(value, ends[leaf[is_own]], slopes[is_own])
        gated, columns = part(np.unique(tree_of_node[leaf[is_own]]), gates, value)
        slope = VaryingSlope(gated, np.append(columns[:-1], factor), len(sources))
        parts.append(SumPart(slope, np.arange(len(sources)), identity))  # which copies no rows
    return FormSum(tuple(parts), len(sources), trees.has_output_axis)


def _linear_fields(tree: dict[str, str]) -> dict[str, str]:
    """With single spaces between the numbers. Training may have added trees that are not linear."""
    if not int(tree.get("is_linear", 0)):
        none = " ".join("0" * int(tree["num_leaves"]))
        return {"leaf_const": tree["leaf_value"], "num_features": none}
    names = "leaf_const", "num_features", "leaf_features", "leaf_coeff"
    return {name: " ".join(filter(None, tree[name].split(" "))) for name in names}


def _may_be_nan(nodes: LinkedNodes, leaves: Ints, columns: Ints) -> Bools:
    """For each of the leaves, whether a row with NaN in its column can reach it."""
    splits, parent = np.flatnonzero(nodes.left != LEAF), np.full(len(nodes.left), -1)
    parent[nodes.left[splits]] = parent[nodes.right[splits]] = splits
    way_of_nan = np.where(nodes.missing_left, nodes.left, nodes.right)
    can_reach, child = np.ones(len(leaves), bool), leaves
    for _ in range(len(splits)):  # which ends even if nodes that no root reaches form a cycle
        if not (is_below := (above := parent[child]) >= 0).any():
            break
        can_reach &= ~is_below | (nodes.feature[above] != columns) | (way_of_nan[above] == child)
        child = np.where(is_below, above, child)
    return can_reach


def _with_chains(
    nodes: LinkedNodes, tree_starts: Ints, leaves: Ints, columns: Ints, gate: int
) -> tuple[LinkedNodes, Ints, Ints]:
    """Puts a split on NaN in each of `columns` before its leaf, and one on `gate` before each tree.

    Returns the nodes, the gates among them, and for each old leaf the one that rows without NaN
    reach. Those with NaN reach the old leaf, and a closed gate leads to a leaf of its own.
    """
    n_old, n_asked, n_trees = len(nodes.left), len(leaves), len(tree_starts) - 1
    asks, gates = n_old + np.arange(n_asked), n_old + n_asked + np.arange(n_trees)
    chained, firsts, lengths = np.unique(leaves, return_index=True, return_counts=True)
    closed, entry, ends = gates[-1] + 1, np.arange(n_old), np.arange(n_old)
    entry[chained], ends[chained] = asks[firsts], closed + 1 + np.arange(len(chained))
    onward = asks + 1
    onward[firsts + lengths - 1] = ends[chained]

    def joined(old: Any, at_asks: object, at_gates: object, at_leaves: int = 0) -> Any:
        added = (n_asked, at_asks), (n_trees, at_gates), (1 + len(chained), at_leaves)
        return np.concatenate([old, *(np.full(n, fill, old.dtype) for n, fill in added)])

    is_leaf = nodes.left == LEAF
    longer = replace(
        nodes,
        left=joined(np.where(is_leaf, LEAF, entry[nodes.left]), onward, closed, LEAF),
        right=joined(entry[nodes.right], leaves, entry[tree_starts[:-1]]),
        feature=joined(nodes.feature, columns, gate),
        threshold=joined(nodes.threshold, np.inf, 0.5),
        missing_left=joined(nodes.missing_left, False, False),
    )
    return longer, gates, ends
