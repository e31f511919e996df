"""Where rows go at each node of a `TreeEnsemble`, for code that works on its nodes as they are."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, Matrix
from shapquad.budgets import TASK_BYTES
from shapquad.lazy import load
from shapquad.models.trees import LEAF, TreeEnsemble

_LANES = 32  # rows in a block, one for each bit of a uint32


def goes_left(trees: TreeEnsemble, row: Matrix) -> Bools:
    """Whether one encoded row, (1, n_columns), would go left at each node."""
    return (_left_bits(trees, row)[0] & 1).astype(np.bool_)


def count_rows(trees: TreeEnsemble, rows: Matrix, weights: Floats | None = None) -> Floats:
    """The number, or else the weight, of the encoded rows that reach each node."""
    if weights is not None:
        parts = (each * count_rows(trees, rows[weights == each]) for each in np.unique(weights))
        return sum(parts, np.zeros(len(trees.left)))
    counts = np.zeros(len(trees.left))
    step = _LANES * max(1, TASK_BYTES // (4 * len(counts)))
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step]
        bits = _left_bits(trees, chunk)
        reach = np.zeros_like(bits)
        is_row = np.arange(len(bits) * _LANES) < len(chunk)
        masks = np.packbits(is_row, bitorder="little").view("<u4")
        reach[:, trees.tree_starts[:-1]] = masks[:, None]
        for splits, left, right in levels(trees, np.arange(trees.n_trees)):
            reach[:, left] = reach[:, splits] & bits[:, splits]
            reach[:, right] = reach[:, splits] & ~bits[:, splits]
        counts += np.bitwise_count(reach).sum(axis=0)
    return counts


def levels(trees: TreeEnsemble, chosen: Ints) -> Iterator[tuple[Ints, Ints, Ints]]:
    """The splits of the chosen trees at each depth, with their left and their right children."""
    nodes = roots = trees.tree_starts[chosen]
    while (is_split := trees.left[nodes] != LEAF).any():
        splits, roots = nodes[is_split], roots[is_split]
        left, right = roots + trees.left[splits], roots + trees.right[splits]
        yield splits, left, right
        nodes, roots = np.concatenate([left, right]), np.tile(roots, 2)


def _left_bits(trees: TreeEnsemble, rows: Matrix) -> Ints:
    """Bit r % 32 of [r // 32, node] is set if row r goes left there. A leaf's bits mean nothing."""
    route = load("shapquad.trees.route")  # here, so that `import shapquad` does not load Numba
    is_split, columns = trees.left != LEAF, route.to_blocks(rows, _LANES)
    conditions, words = route.conditions_of(trees, is_split), route.category_words(trees)
    bits = np.zeros((len(columns), len(is_split)), np.uint32)
    bits[:, is_split] = route.route_blocks(conditions, words, columns)
    return bits
