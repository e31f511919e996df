"""The sweep: the walk for a single row, with the quadrature nodes as the vector lanes.

One row cannot hide the cost of mispredicted branches as a block does, so this takes each piece in
two straight passes, down and up, that never branch on its shape. `soft_tree` has the formulas.
"""

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.core.threads import in_steps
from shapquad.jit.aligned import aligned_zeros
from shapquad.jit.compiling import compiled
from shapquad.jit.vectors import fma, load, store
from shapquad.trees.route import Bits
from shapquad.trees.soft_tree import SWEEP_LANES, ascend, descend, presence
from shapquad.trees.stages import RoutedRows
from shapquad.trees.walk import PieceArrays, SoftWalk
from shapquad.trees.walk_stages import WalkStage


class SweepStage(WalkStage):
    """Takes the rows one at a time, which is faster for one or two, and needs little memory."""

    def run(self, rows: RoutedRows, prepared: SoftWalk) -> None:
        (_, n_targets, lanes), n_slots = rows.out.shape, 2 * self.pieces.n_levels
        given = prepared.arrays, prepared.node_counts, prepared.rules
        for row in in_steps(range(rows.n_rows)):
            block, lane = divmod(row, lanes)
            stack = aligned_zeros(n_slots + 2 * prepared.most_splits + n_targets, SWEEP_LANES)
            scratch = np.empty(n_slots, np.int64), stack, stack[n_slots:]
            out = stack[len(stack) - n_targets :]
            _sweep(*given, rows.bits[block], lane, *scratch, out)
            rows.out[block, :, lane] += out.sum(axis=1)


@compiled
def _sweep(
    pieces: PieceArrays,
    node_counts: Ints,
    rules: Floats,
    bits: Bits,
    lane: int,
    followed: Ints,
    stack: Floats,
    saved: Floats,
    out: Floats,
) -> None:
    """Add each split's terms for the row `lane` of one block's `bits` to `out[target]`.

    Args:
        rules: As in `SoftWalk`, with room for whole vectors, whose spare weights are 0.
        followed: (2 * levels,) scratch: o for the edge taken into a level, and for its right edge.
        stack: (2 * levels, SWEEP_LANES) finite scratch for c, and then for G.
        saved: (2 * splits of the largest piece, SWEEP_LANES) scratch for p and s * du * c.
        out: (targets, SWEEP_LANES), to be summed over its last axis.
    """
    (splits, starts, branches, _, z, targets), width = pieces, SWEEP_LANES
    followed[0] = 1
    for piece in range(len(node_counts)):
        first, end, n_nodes = starts[piece], starts[piece + 1], node_counts[piece]
        for node in range(0, n_nodes, width):
            t = load(rules, 2 * n_nodes * rules.shape[2] + node, width)
            store(stack, 0, load(rules, (2 * n_nodes + 1) * rules.shape[2] + node, width))
            for position in range(first, end):
                split, branch = splits[np.uint64(position)], branches[np.uint64(position)]
                level = 2 * np.int64(split.depth)
                followed[level] = followed[level + split.is_right]
                o = followed[2 * np.int64(split.earlier)]
                o_left = o & ((np.int64(bits[branch.bit]) >> lane) ^ branch.left_if_clear)
                followed[level + 2], followed[level + 3] = o_left, o - o_left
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
                weight = load(saved, (2 * (position - first) + 1) * width, width)
                at = targets[np.uint64(position)] * width
                store(out, at, fma(weight, gap, load(out, at, width)))
