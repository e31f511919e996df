"""The soft tree's gradient for a row on its own, with the quadrature nodes as the vector lanes.

One row cannot hide the cost of mispredicted branches as a block does, so this takes each piece in
two straight passes, down and up, that never branch on its shape. `soft_tree` has the formulas.
"""

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import compiled
from shapquad.jit.vectors import fma, load, store
from shapquad.trees.routing import Bits
from shapquad.trees.soft_tree import ascend, descend, presence
from shapquad.trees.splits import Splits

NODES_AT_ONCE = 4  # all that a path of up to eight players needs


@compiled
def sweep(
    splits: Splits,
    piece_starts: Ints,
    z: Floats,
    targets: Ints,
    node_counts: Ints,
    rules: Floats,
    bits: Bits,
    lane: int,
    obeyed: Ints,
    stack: Floats,
    saved: Floats,
    out: Floats,
) -> None:
    """Add each split's terms for the row `lane` of one block's `bits` to `out[target]`.

    Args:
        rules: As for `walk`, with room for whole vectors, whose spare weights are 0.
        obeyed: (2 * levels,) scratch: o for the edge taken into a level, and for its right edge.
        stack: (2 * levels, NODES_AT_ONCE) finite scratch for c, and then for G.
        saved: (2 * splits of the largest piece, NODES_AT_ONCE) scratch for p and s * du * c.
        out: (targets, NODES_AT_ONCE), to be summed over its last axis.
    """
    width = NODES_AT_ONCE
    obeyed[0] = 1
    for piece in range(len(node_counts)):
        first, end, n_nodes = piece_starts[piece], piece_starts[piece + 1], node_counts[piece]
        for node in range(0, n_nodes, width):
            t = load(rules, 2 * n_nodes * rules.shape[2] + node, width)
            store(stack, 0, load(rules, (2 * n_nodes + 1) * rules.shape[2] + node, width))
            for position in range(first, end):
                split = splits[np.uint64(position)]
                level = 2 * np.int64(split.depth)
                obeyed[level] = obeyed[level + split.is_right]
                o = obeyed[2 * np.int64(split.earlier)]
                o_left = o & ((np.int64(bits[split.condition]) >> lane) ^ split.turned)
                obeyed[level + 2], obeyed[level + 3] = o_left, o - o_left
                s = o_left - split.share * o
                u, du = presence(z[np.uint64(position)], t)
                reach = load(stack, (level + split.is_right) * width, width)
                chance_left = fma(s, u, split.share)
                reach_left, reach_right = descend(reach, chance_left)
                store(stack, (level + 2) * width, reach_left)
                store(stack, (level + 3) * width, reach_right)
                store(saved, 2 * (position - first) * width, chance_left)
                store(saved, (2 * (position - first) + 1) * width, s * du * reach)
            for position in range(end - 1, first - 1, -1):
                split = splits[np.uint64(position)]
                level, n_subtrees = 2 * np.int64(split.depth), np.int64(split.n_subtrees)
                left = load(stack, (level + 2) * width, width)
                right = load(stack, (level + 3) * width, width)
                expected, gap = ascend(
                    load(saved, 2 * (position - first) * width, width),
                    fma(left, (n_subtrees + 1) >> 1, split.left_value),
                    fma(right, n_subtrees >> 1, split.right_value),
                )
                store(stack, (level + split.is_right) * width, expected)
                pull = load(saved, (2 * (position - first) + 1) * width, width)
                at = targets[np.uint64(position)] * width
                store(out, at, fma(pull, gap, load(out, at, width)))
