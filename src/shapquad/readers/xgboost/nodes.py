"""XGBoost's saved trees as a `TreeEnsemble`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints, starts_of
from shapquad.models.trees import LEAF, NO_CATEGORIES, CategorySets, TreeEnsemble, used_columns
from shapquad.readers.common.refusals import check, unsupported
from shapquad.readers.xgboost.ubjson import RecordField, RecordFields


def read_trees(
    trees: RecordFields, outputs: Ints, weights: Floats, base_value: Floats, n_inputs: int
) -> tuple[TreeEnsemble, Ints]:
    """The trees, tree i adding `weights[i]` times its leaves to `outputs[i]`; and their inputs."""
    widths = np.maximum(trees["size_leaf_vector"].values, 1)
    n_trees = len(trees["left_children"].counts)
    check(
        len(outputs) == len(weights) == len(widths) == n_trees, "it lists a wrong number of trees"
    )
    check((widths == 1) | (widths == len(base_value)), "size_leaf_vector is wrong")
    widths = widths.astype(np.int64)
    if (widths != widths[0]).any():  # `multi_strategy` changed between rounds
        trees, tree, place = _as_scalar_trees(trees, widths)
        outputs, weights, widths = outputs[tree] + place, weights[tree], np.ones_like(tree)
    sizes = trees["left_children"].counts

    def nodes(field: str, dtype: Any) -> NDArray[Any]:
        check(trees[field].counts == sizes, f"{field} has the wrong length")
        return trees[field].values.astype(dtype)

    left, right = nodes("left_children", np.int64), nodes("right_children", np.int64)
    is_split = left != LEAF
    feature = nodes("split_indices", np.int64)
    sources, feature = used_columns(feature, is_split, scratch=feature)
    check((sources >= 0) & (sources < n_inputs), "a split reads a feature that does not exist")

    # JSON holds short decimals, which only float32 turns back into XGBoost's numbers.
    condition = nodes("split_conditions", np.float32)
    if widths[0] == 1:
        value = condition.astype(np.float64)[:, None]
    else:
        stored, first = _vector_leaves(trees, widths)
        value = stored.reshape(-1, widths[0]).astype(np.float64)[first // widths[0]]
    if (weights != 1).any():
        value = value * np.repeat(weights, sizes)[:, None]
    missing_left = nodes("default_left", np.bool_)

    # XGBoost sends listed categories right and we send them left, so the children swap places.
    sets = _category_sets(trees, sizes)
    listed = sets.nodes
    if "split_type" in trees:
        marked = np.flatnonzero(nodes("split_type", np.bool_) & is_split)
        check(np.array_equal(marked, listed[is_split[listed]]), "a split lists no categories")
    listed = listed[is_split[listed]]
    left[listed], right[listed] = right[listed], left[listed]
    missing_left[listed] ^= True

    form = TreeEnsemble(
        left=left,
        right=right,
        feature=feature,
        threshold=np.nextafter(condition, np.float32(-np.inf)),  # x < t, in float32
        value=value if value.shape[1] > 1 else value[:, 0],
        cover=nodes("sum_hessian", np.float32),
        tree_sizes=sizes,
        n_features=len(sources),
        missing_left=missing_left,
        categories=sets,
        tree_output=outputs,
        base_value=base_value if len(base_value) > 1 else base_value[0],
        copy=False,
    )
    check(form.n_outputs == len(base_value), "a tree adds to an output that does not exist")
    return form, sources


def first_trees(trees: RecordFields, n_trees: int) -> RecordFields:
    """The fields of the first `n_trees` trees."""
    return {
        field: RecordField(column.values[: column.counts[:n_trees].sum()], column.counts[:n_trees])
        for field, column in trees.items()
    }


def check_for_native_loader(trees: RecordFields, n_inputs: int, n_outputs: int) -> None:
    """Refuse what we do not read but XGBoost trusts, so that a corrupt file cannot crash it."""
    sizes = trees["left_children"].counts
    node = np.arange(sizes.sum()) - np.repeat(starts_of(sizes)[:-1], sizes)
    check(np.array_equal(trees["id"].values, np.arange(len(sizes))), "trees are misnumbered")
    check(np.array_equal(trees["num_nodes"].values, sizes), "num_nodes is wrong")
    check(trees["num_feature"].values <= n_inputs, "num_feature is wrong")
    widths = trees["size_leaf_vector"].values
    check(np.isin(widths, (0, 1, n_outputs)), "size_leaf_vector is wrong")
    for field in ("parents", "loss_changes"):
        check(trees[field].counts == sizes, f"{field} has the wrong length")
    parent = trees["parents"].values
    is_known = (parent >= 0) & (parent < np.repeat(sizes, sizes))
    check(is_known | ((node == 0) & np.isin(parent, (-1, 2**31 - 1))), "a parent does not exist")
    left, right = trees["left_children"].values, trees["right_children"].values
    # XGBoost's predictor takes the right child to be the node after the left one.
    check((left == LEAF) | (right == left + 1), "a split's children are not neighbours")
    for field in trees.keys() & {"split_type", "default_left"}:
        check(np.isin(trees[field].values, (0, 1)), f"{field} is neither 0 nor 1")


def _as_scalar_trees(trees: RecordFields, widths: Ints) -> tuple[RecordFields, Ints, Ints]:
    """One tree for each entry of a tree's leaves; with its original, and which entry that is.

    A form's leaves have one width, and widening the scalar ones would multiply their size.
    """
    stored, first = _vector_leaves(trees, widths)
    tree = np.repeat(np.arange(len(widths)), widths)
    place = _positions(np.zeros_like(widths), widths)

    def copies(column: RecordField) -> RecordField:
        counts = column.counts[tree]
        return RecordField(
            column.values[_positions(starts_of(column.counts)[tree], counts)], counts
        )

    scalar = {f: copies(c) for f, c in trees.items() if f not in ("leaf_weights", "base_weights")}
    left, condition = scalar["left_children"], scalar["split_conditions"]
    check(condition.counts == left.counts, "split_conditions has the wrong length")
    is_vector_leaf = (left.values == LEAF) & np.repeat(widths[tree] > 1, left.counts)
    at = copies(RecordField(first, trees["left_children"].counts)).values + np.repeat(
        place, left.counts
    )
    condition.values[is_vector_leaf] = stored[at[is_vector_leaf]]
    return scalar, tree, place


def _positions(starts: Ints, counts: Ints) -> Ints:
    """Runs of `counts` whole numbers from each of `starts`, end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - starts_of(counts)[:-1], counts)


def _vector_leaves(trees: RecordFields, widths: Ints) -> tuple[NDArray[np.float32], Ints]:
    """All `leaf_weights`, and where each node's start among them, or 0 if it is no vector leaf.

    A vector leaf's right child is its row in its tree's `leaf_weights`.
    """
    if "leaf_weights" not in trees or "sum_hessian" not in trees:
        raise unsupported(
            "XGBoost model",
            "its vector leaves (multi_output_tree) come from a release that saves no covers",
            "Fit it again with XGBoost 3.2 or newer",
        )
    stored, left, right = trees["leaf_weights"], trees["left_children"], trees["right_children"]
    n_rows, sizes, row = stored.counts // widths, left.counts, right.values.astype(np.int64)
    check(right.counts == sizes, "right_children has the wrong length")
    check(stored.counts % widths == 0, "leaf_weights has the wrong length")
    check((widths == 1) | (2 * n_rows > sizes), "leaf_weights has the wrong length")
    width = np.repeat(widths, sizes)
    is_other = (left.values != LEAF) | (width == 1)
    check(is_other | ((row >= 0) & (row < np.repeat(n_rows, sizes))), "a leaf has no weights")
    first = row * width + np.repeat(starts_of(stored.counts)[:-1], sizes)
    return stored.values.astype(np.float32), np.where(is_other, 0, first)


def _category_sets(trees: RecordFields, sizes: Ints) -> CategorySets:
    if "categories_nodes" not in trees:
        return NO_CATEGORIES
    fields = [trees[f"categories{part}"] for part in ("_nodes", "_sizes", "_segments", "")]
    if not any(field.counts.any() for field in fields):
        return NO_CATEGORIES
    node, n_codes, segment, code = (field.values.astype(np.int64) for field in fields)
    n_sets, n_tree_codes = fields[0].counts, fields[3].counts
    fault = "a split's categories are out of range"
    check((fields[1].counts == n_sets) & (fields[2].counts == n_sets), fault)
    tree = np.repeat(np.arange(len(sizes)), n_sets)
    check((node >= 0) & (node < sizes[tree]) & (n_codes > 0) & (n_codes <= len(code)), fault)
    first_code = np.cumsum(n_codes) - n_codes
    check(first_code == segment + starts_of(n_tree_codes)[tree], fault)
    check(np.bincount(tree, n_codes, len(sizes)) == n_tree_codes, fault)
    node += starts_of(sizes)[tree]
    check(np.diff(node) > 0, fault)
    return CategorySets.from_runs(node, n_codes, code)
