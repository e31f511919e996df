"""The pair walk: interventional values on long paths, visiting only leaves that hybrid rows reach.

A row *fails* a player if it does not follow one of that player's edges on the path. A pair of an
explained row and a background row stays *alive* while no player is failed by both. If it reaches a
leaf of value v, where the background row fails a players and the explained row b others, each of
the a gains v M[a - 1, b] and each of the b loses v M[a, b - 1]. M[a, b] is the mean of
t^a (1 - t)^b under the index. In the code, `other` is a background row.

Leaves only add to running totals of these gains and losses. An edge on which a row first fails a
player credits that player with how much the totals grow below it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Floats, Ints, Whole
from shapquad.core.threads import in_steps
from shapquad.jit.aligned import aligned_zeros
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import Vector, load, lowest_set_bit, select, splat, store
from shapquad.trees.flatten import Splits
from shapquad.trees.route import Bits
from shapquad.trees.stages import MANY_LANES, Branches, RoutedRows, Stage

LANES = MANY_LANES  # explained rows at once, and also background rows at once
_LOSSES = LANES * LANES  # where the losses start in the scratch array `totals`
# An edge on the path. Each mask has a bit for each explained row or each background row.
_EDGE = np.dtype(
    [
        ("split", "i8"),
        ("side", "i8"),
        ("rows_follow", "i8"),  # rows that follow all of the split's player's edges down to here
        ("others_follow", "i8"),
        ("rows_leave", "i8"),  # rows that fail the player here for the first time
        ("others_leave", "i8"),  # the same, among those that are alive with some row
    ]
)


class _PairScratch(NamedTuple):
    """Working arrays. Level k is the edge below the path's split at depth k - 1."""

    path: NDArray[Any]
    alive: Ints  # (levels, LANES): the mask of rows that are alive with each background row
    n_failed: Ints  # (levels, 2, LANES): a for each background row, and b for each explained row
    credit_before: Floats  # (levels, LANES)
    queue: Ints  # (pairs + 1, 2): a background row, and a mask of rows
    totals: Floats  # (LANES + 1, LANES): gains for each background row, then losses


class PairStage(Stage):
    """Follows each pair of an explained row and a background row to the leaves that it reaches."""

    fewest_rows = 2 * LANES

    def _prepare(self) -> tuple[Any, ...]:
        return self.pieces.splits, self.pieces.starts, self.branches, self.terms()[1]

    def run(self, rows: RoutedRows, prepared: tuple[Any, ...]) -> None:
        background, n_levels = self.problem.background, self.pieces.n_levels
        assert background is not None
        scratch = _PairScratch(
            np.zeros(n_levels, _EDGE),
            aligned_zeros(n_levels * LANES).view(np.int64),
            aligned_zeros(n_levels * LANES).view(np.uint32),
            aligned_zeros(n_levels * LANES),
            np.empty(2 * (LANES * LANES + 1), np.int64),
            aligned_zeros(_LOSSES + LANES),
        )
        weights, means = (
            np.empty((self.problem.forest.n_outputs, LANES, LANES)),
            self.problem.moments,
        )
        flat_weights = weights.reshape(len(weights), -1)
        for start in in_steps(range(0, len(background.weights), LANES)):
            others = slice(start, start + LANES)
            [other_bits] = self.route(background.rows[others], self.problem.lanes)
            n_others = len(background.weights[others])
            weights[:, :n_others] = background.weights[others, None]
            for block, first in enumerate(in_steps(range(0, rows.n_rows, LANES))):
                n_rows = min(LANES, rows.n_rows - first)
                if rows.per_row is not None:
                    weights[:, :n_others, :n_rows] = rows.per_row[first : first + n_rows, others].T
                routed = rows.bits[block], n_rows, other_bits, n_others
                _walk_pairs(prepared, means, *routed, flat_weights, scratch, rows.out[block])


@inlined
def _at(position: int) -> Whole:
    return np.uint64(position)  # unsigned, which spares the check for a negative index


@inlined
def _running_credit(totals: Floats, edge: Any) -> Vector:
    """The totals so far of the rows that first fail the player on this edge."""
    credit, others = select(edge.rows_leave, load(totals, _LOSSES, LANES), 0.0), edge.others_leave
    while others:
        credit += load(totals, lowest_set_bit(others) * LANES, LANES)
        others &= others - 1
    return credit


@inlined
def _reach_leaf(
    scratch: _PairScratch, level: int, others: Any, value: float, moments: Floats, weights: Floats
) -> None:
    """Add a leaf to each live pair's totals. Queueing the remaining rows again saves a branch."""
    queue, totals, head, tail = scratch.queue, scratch.totals, 0, 0
    while others:
        other = lowest_set_bit(others)
        queue[_at(tail)], queue[_at(tail + 1)] = other, scratch.alive[_at(level * LANES + other)]
        others, tail = others & (others - 1), tail + 2
    while head < tail:
        other, rows = queue[_at(head)], queue[_at(head + 1)]
        row = lowest_set_bit(rows)
        a = scratch.n_failed[_at(2 * level * LANES + other)]
        b = scratch.n_failed[_at((2 * level + 1) * LANES + row)]
        worth = value * weights[_at(other * LANES + row)]
        totals[_at(other * LANES + row)] += worth * moments[a, _at(b + 1)]
        totals[_at(_LOSSES + row)] -= worth * moments[_at(a + 1), b]
        rows &= rows - 1
        queue[_at(tail)], queue[_at(tail + 1)] = other, rows
        head, tail = head + 2, tail + 2 * (rows != 0)


@compiled
def _walk_pairs(
    pieces: tuple[Splits, Ints, Branches, Ints],
    moments: Floats,
    row_bits: Bits,
    n_rows: int,
    other_bits: Bits,
    n_others: int,
    weights: Floats,
    scratch: _PairScratch,
    out: Floats,
) -> None:
    """Add the values of one block of rows against one block of background rows to `out[target]`.

    Args:
        moments: M[a, b] at [a + 1, b + 1], behind a row and a column of zeros.
        row_bits, other_bits: (conditions,) for the explained and the background rows.
        weights: (outputs, LANES * LANES), by background row and then by explained row.
    """
    splits, piece_starts, branches, targets = pieces
    path, totals = scratch.path, scratch.totals
    path[0].rows_follow = path[0].others_follow = -1
    for other in range(LANES):
        scratch.alive[other] = ~(-2 << (n_rows - 1)) if other < n_others else 0
    for piece in range(len(piece_starts) - 1):
        for other in range(n_others):
            store(totals, other * LANES, splat(0.0, LANES))
        store(totals, _LOSSES, splat(0.0, LANES))
        level: Any = np.int64(1)  # with a plain 1, the helpers would compile twice
        position, side = piece_starts[piece], 0
        own_weights = weights[splits[position].output]
        while level:
            split, edge = splits[_at(position)], path[_at(level)]
            edge.split, edge.side = position, side
            value = split.right_value if side else split.left_value
            live_others = np.int64(0)
            if side < split.n_subtrees or value != 0.0:
                branch, earlier = branches[_at(position)], path[split.earlier]
                bit, flip = branch.bit, -(np.int64(branch.left_if_clear) ^ side)
                edge.rows_follow = earlier.rows_follow & (np.int64(row_bits[bit]) ^ flip)
                edge.others_follow = earlier.others_follow & (np.int64(other_bits[bit]) ^ flip)
                alive = load(scratch.alive, (level - 1) * LANES, LANES)
                alive = select(edge.others_follow, alive, alive & edge.rows_follow)
                store(scratch.alive, level * LANES, alive)
                live_others = np.int64(alive != 0)
                edge.rows_leave = earlier.rows_follow ^ edge.rows_follow
                edge.others_leave = (earlier.others_follow ^ edge.others_follow) & live_others
            is_open = live_others != 0
            if is_open:
                a = load(scratch.n_failed, (2 * level - 2) * LANES, LANES)
                b = load(scratch.n_failed, (2 * level - 1) * LANES, LANES)
                store(scratch.n_failed, 2 * level * LANES, select(edge.others_leave, a + 1, a))
                store(scratch.n_failed, (2 * level + 1) * LANES, select(edge.rows_leave, b + 1, b))
                store(scratch.credit_before, level * LANES, _running_credit(totals, edge))
                if side < split.n_subtrees:
                    position += 1 + side * splits[_at(position + 1)].size
                    level, side = level + 1, 0
                    continue
                _reach_leaf(scratch, level, live_others, value, moments, own_weights)

            while level:  # close edges, up to the first left one
                edge = path[_at(level)]
                position = edge.split
                if is_open:
                    before = load(scratch.credit_before, level * LANES, LANES)
                    growth = _running_credit(totals, edge) - before
                    at = targets[_at(position)] * LANES
                    store(out, at, load(out, at, LANES) + growth)
                if edge.side == 0:
                    break
                level, is_open = level - 1, True
            side = 1
