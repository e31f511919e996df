"""Trees as clauses, when a column may depend on several players. `forks` describes the clauses.

Against one background row, a split on such a column is a small tree of *steps*, one level for each
of its players. A step asks if its player is present, in the lanes whose outcome depends on that.
The last player's step then has the split's own children, as a split on a plain column does.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from shapquad.arrays import Ints
from shapquad.core.pair_games import LANES, Mixtures, PairGames
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import load, lowest_set_bit
from shapquad.trees.flatten import SPLIT, Splits
from shapquad.trees.forest import Forest
from shapquad.trees.forks import ForkScratch, collect_clauses, reached_lanes, visit
from shapquad.trees.route import Bits, route_blocks, to_blocks

_AT_ONCE = 16  # players of the path that one vector comparison searches


def pair_games(forest: Forest, mixtures: Mixtures) -> PairGames:
    sets = mixtures.set_of_column[forest.conditions["column"]]
    depth = int(mixtures.sizes.max()) * (forest.depth + 1)
    routed = [
        route_blocks(forest.conditions, forest.words, to_blocks(each, LANES))
        for each in mixtures.columns
    ]
    bits, layout = np.stack(routed, axis=2), (sets, *mixtures[2:])
    waiting, path = np.empty((depth + 2, 5), np.int64), np.full(depth + 1 + _AT_ONCE, -1, np.int32)

    steps = np.empty(1, SPLIT)

    def find(block: int, roots: Ints, scratch: ForkScratch) -> int:
        return _find_clauses(
            forest.splits, roots, bits[block], layout, waiting, path, steps, scratch
        )

    return collect_clauses(forest, mixtures.columns.shape[1], depth, find)


@inlined
def _earlier(path: Ints, top: int, depth: int, player: int) -> int:
    """1 + the depth of the nearest step above on this player, or 0."""
    first, found = 0, np.int64(load(path, top - depth + 1, _AT_ONCE) == player)
    while (found == 0) & (first + _AT_ONCE < depth):
        first += _AT_ONCE
        found = np.int64(load(path, top - depth + 1 + first, _AT_ONCE) == player)
    return max(0, depth - first - lowest_set_bit(found | 1 << _AT_ONCE))


@compiled
def _find_clauses(
    splits: Splits,
    roots: Ints,
    bits: Bits,
    layout: tuple[Ints, Ints, Ints, Ints],
    waiting: Ints,
    path: Ints,
    steps: Splits,
    scratch: ForkScratch,
) -> int:
    """`bits` is (conditions, hybrids). `layout` has each condition's set, then as in `Mixtures`.

    `steps` holds the current step as a split, and `path[top - depth]` is a player above.
    A step is `waiting` as its split, how many members are decided, their choice, depth and side.
    """
    sets, sizes, members, hybrid_of = layout
    n_found: Any = np.int64(0)  # with a plain 0, the helpers would compile twice
    top = len(path) - _AT_ONCE - 1
    for root in roots:
        height = 1
        waiting[0, 0], waiting[0, 1], waiting[0, 2], waiting[0, 3], waiting[0, 4] = root, 0, 0, 0, 0
        while height:
            height -= 1
            own = waiting[np.uint64(height)]
            position, member, choice, depth, is_right = own[0], own[1], own[2], own[3], own[4]
            if n_found + LANES > len(scratch.found):
                return -1
            split, step = splits[np.uint64(position)], steps[0]
            players, outcomes = np.uint64(sets[split.condition]), bits[split.condition]
            hybrids, bit, n_choices = hybrid_of[players], 1 << member, 1 << sizes[players]
            row_left = other_left = np.int64(0)
            while 2 * bit < n_choices:  # steps on which no lane depends are left out
                for later in range(choice, n_choices, 2 * bit):
                    row_left |= np.int64(outcomes[hybrids[later]] ^ outcomes[hybrids[later | bit]])
                if row_left & reached_lanes(depth, is_right, scratch):
                    break
                member, bit, row_left = member + 1, 2 * bit, np.int64(0)
            step.player, step.output = members[players, np.uint64(member)], split.output
            step.depth, step.is_right = depth, is_right
            step.earlier, path[np.uint64(top - depth)] = (
                _earlier(path, top, depth, step.player),
                step.player,
            )
            if 2 * bit == n_choices:
                flip = -np.int64(split.is_swapped)
                row_left = np.int64(outcomes[np.uint64(hybrids[np.uint64(choice | bit)])]) ^ flip
                other_left = np.int64(outcomes[np.uint64(hybrids[np.uint64(choice)])]) ^ flip
                step.left_value, step.right_value = split.left_value, split.right_value
                step.n_subtrees, left = split.n_subtrees, (position + 1, 0, 0)
                right = (
                    position + 1 + splits[np.uint64(position + (split.n_subtrees > 0))].size,
                    0,
                    0,
                )
            else:
                step.left_value, step.right_value, step.n_subtrees = 0.0, 0.0, 2
                left, right = (position, member + 1, choice | bit), (position, member + 1, choice)
            n_found = visit(step, row_left, other_left, n_found, scratch)
            for side in (1, 0):
                own = waiting[np.uint64(height)]
                own[0], own[1], own[2] = right if side else left
                own[3], own[4] = depth + 1, side
                height += (step.n_subtrees > side) & (reached_lanes(depth + 1, side, scratch) != 0)
    return n_found
