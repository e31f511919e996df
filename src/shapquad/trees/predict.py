"""The trees' output, from routed bits."""

import numpy as np

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import compiled
from shapquad.jit.vectors import lanes_of, load, select, splat, store
from shapquad.trees.routing import Bits
from shapquad.trees.splits import Splits


@compiled
def add_leaves(splits: Splits, bits: Bits, reached: Ints, out: Floats) -> None:
    """Add the leaves that rows reach to `out[block, output]`. `reached` is (2, levels) scratch."""
    lanes = lanes_of(bits)
    reached[0, 0] = -1
    for block in range(len(bits)):
        total = splat(0.0, lanes)
        for position in range(len(splits)):
            split = splits[position]
            here = reached[split.is_right, split.depth]
            left = here & (np.int64(bits[block, split.condition]) ^ -np.int64(split.turned))
            reached[0, split.depth + 1], reached[1, split.depth + 1] = left, here ^ left
            leaves = select(here, splat(split.right_value, lanes), 0.0)
            total += select(left, split.left_value, leaves)
            if position + 1 == len(splits) or splits[position + 1].output != split.output:
                at = (block * out.shape[1] + split.output) * lanes
                store(out, at, load(out, at, lanes) + total)
                total = splat(0.0, lanes)
