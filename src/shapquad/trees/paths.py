"""Where rows go at each node of a `TreeEnsemble`, for code that works on its nodes as they are."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, Matrix
from shapquad.lazy import load
from shapquad.models.trees import LEAF, TreeEnsemble

_LANES = 32  # rows in a block, one for each bit of a uint32
_WORDS_PER_PASS = 2**22  # blocks times nodes: 16 MB of bits


def goes_left(trees: TreeEnsemble, row: Matrix) -> Bools:
    """Whether one encoded row, (1, n_columns), would go left at each node."""
    return (_left_bits(trees, row)[0] & 1).astype(np.bool_)


def count_rows(trees: TreeEnsemble, rows: Matrix, weights: Floats | None = None) -> Floats:
    """The number, or else the weight, of the encoded rows that reach each node."""
    if weights is not None:
        parts = (each * count_rows(trees, rows[weights == each]) for each in np.unique(weights))
        return sum(parts, np.zeros(len(trees.left)))
    counts = np.zeros(len(trees.left))
    step = _LANES * max(1, _WORDS_PER_PASS // len(counts))
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step]
        bits = _left_bits(trees, chunk)
        reach = np.zeros_like(bits)
        is_row = np.arange(len(bits) * _LANES) < len(chunk)
        reach[:, trees.tree_starts[:-1]] = np.packbits(is_row, bitorder="little").view("<u4")[
            :, None
        ]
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
    # Imported here, so that `import shapquad` does not load Numba.
    load("shapquad.trees.build")
    from shapquad.trees.flattening import conditions_of
    from shapquad.trees.stages import route_blocks, to_blocks

    is_split, columns = trees.left != LEAF, to_blocks(rows, _LANES)
    words = trees.categories.words if len(trees.categories.nodes) else None
    bits = np.zeros((len(columns), len(is_split)), np.uint32)
    bits[:, is_split] = route_blocks(conditions_of(trees, is_split), words, columns)
    return bits
