"""CatBoost's two layouts of trees, as ordinary nodes. A split that holds sends a row right."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints, starts_of
from shapquad.models.trees import LEAF
from shapquad.readers.catboost.cbm import CbmField, CbmModel
from shapquad.readers.common.refusals import check

_MAX_DEPTH = 16  # of the oblivious trees that CatBoost grows
_STEP = np.dtype([("left", "<u2"), ("right", "<u2")])


class CatBoostNodes(NamedTuple):
    """`split` and `leaf` number CatBoost's splits and leaves, and are 0 where there is none."""

    tree_sizes: Ints
    left: Ints
    right: Ints
    split: Ints
    leaf: Ints
    cover: Floats


def read_nodes(model: CbmModel, weights: Floats, n_outputs: int) -> CatBoostNodes:
    splits, sizes, starts = (
        model.vector(field, "<i4").astype(np.int64)
        for field in (CbmField.SPLITS, CbmField.TREE_SIZES, CbmField.TREE_STARTS)
    )
    check(
        (sizes >= 0).all()
        and sizes.sum() == len(splits)
        and np.array_equal(starts, starts_of(sizes)[:-1]),
        "its trees' sizes do not add up",
    )
    steps = model.vector(CbmField.STEPS, _STEP)
    if not len(steps):
        return _oblivious(splits, sizes, weights)
    first_values = model.vector(CbmField.NODE_LEAVES, "<u4").astype(np.int64)
    check(len(steps) == len(first_values) == len(splits) and sizes.all(), "some nodes are missing")
    holds_leaf = (steps["left"] == 0) | (steps["right"] == 0)
    leaves, misalignment = np.divmod(first_values * holds_leaf, n_outputs)
    check(
        not misalignment.any() and (leaves < len(weights)).all(),
        "its nodes do not match its leaves",
    )
    return _non_symmetric(splits, sizes, steps["left"], steps["right"], leaves, weights)


def _oblivious(splits: Ints, depths: Ints, weights: Floats) -> CatBoostNodes:
    """Split k sets bit k of the leaf's number, and CatBoost's SHAP takes the last as the root.

    In breadth-first order, node i then has the children 2i + 1 and 2i + 2, and the leaves come
    last, in their own order. All trees of one depth are laid out at once.
    """
    check(
        (depths <= _MAX_DEPTH).all() and (1 << depths).sum() == len(weights),
        "its trees do not match its leaves",
    )
    sizes = (2 << depths) - 1
    first_node, first_split, first_leaf = map(starts_of, (sizes, depths, 1 << depths))
    left, cover = np.full(sizes.sum(), LEAF), np.empty(sizes.sum())
    split, leaf = np.zeros((2, len(left)), np.int64)
    for depth in np.flatnonzero(np.bincount(depths)).tolist():
        trees = np.flatnonzero(depths == depth)[:, None]
        n_splits = 2**depth - 1
        nodes = first_node[trees] + np.arange(2 * n_splits + 1)
        level = np.repeat(np.arange(depth), 1 << np.arange(depth))
        left[nodes[:, :n_splits]] = 2 * np.arange(n_splits) + 1
        split[nodes[:, :n_splits]] = splits[first_split[trees] + (depth - 1 - level)]
        leaf[nodes[:, n_splits:]] = leaves = first_leaf[trees] + np.arange(n_splits + 1)
        covers = [weights[leaves]]
        for _ in range(depth):
            covers.append(covers[-1][:, ::2] + covers[-1][:, 1::2])
        cover[nodes] = np.hstack(covers[::-1])
    return CatBoostNodes(sizes, left, np.where(left == LEAF, LEAF, left + 1), split, leaf, cover)


def _non_symmetric(
    splits: Ints, sizes: Ints, left_steps: Ints, right_steps: Ints, leaves: Ints, weights: Floats
) -> CatBoostNodes:
    """A stored node steps forward to its children. A step of 0 ends at the leaf that it holds.

    A split that holds a leaf becomes two nodes here: itself, and that leaf right after it.
    """
    stored = np.arange(len(splits))
    tree = np.repeat(np.arange(len(sizes)), sizes)
    check(
        (stored + np.maximum(left_steps, right_steps) < np.cumsum(sizes)[tree]).all(),
        "a node has a child outside its tree",
    )
    is_split = (left_steps > 0) | (right_steps > 0)
    holds_leaf = (left_steps == 0) | (right_steps == 0)
    n_made = is_split.astype(np.int64) + holds_leaf
    node, n_nodes = starts_of(n_made)[:-1], n_made.sum()
    roots, parents = node[starts_of(sizes)[:-1]], node[is_split]
    children = np.full((2, n_nodes), LEAF)
    for child, steps in zip(children, (left_steps, right_steps), strict=True):
        child[parents] = (node[stored + steps] + (steps == 0))[is_split]
    check((np.bincount(children[:, parents].ravel()) < 2).all(), "a node has two parents")

    split, leaf = np.zeros((2, n_nodes), np.int64)
    split[parents] = splits[is_split]
    leaf[(node + is_split)[holds_leaf]] = leaves[holds_leaf]
    cover = weights[leaf]
    levels, level = [], roots
    while len(level := level[children[0, level] != LEAF]):
        levels.append(level)
        level = children[:, level].ravel()
    for level in reversed(levels):
        cover[level] = cover[children[:, level]].sum(axis=0)
    children[:, parents] -= roots[tree[is_split]]
    return CatBoostNodes(
        np.diff(roots, append=n_nodes), children[0], children[1], split, leaf, cover
    )
