"""Interventional values on long paths, in time that follows the leaves that hybrid rows reach.

A row *fails* a player if it disobeys one of that player's edges on the path. A pair of an explained
row and a background row stays *alive* while no player is failed by both. If it reaches a leaf of
value v, where the background row fails a players and the explained row b others, each of the a
gains v M[a - 1, b] and each of the b loses v M[a, b - 1]. M[a, b] is the mean of t^a (1 - t)^b
under the index.

Leaves only add to running totals of these gains and losses. An edge on which a row first fails a
player credits that player with how much the totals grow below it.
"""

from typing import Any, NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints, Whole
from shapquad.backends.compiling import compiled, inlined
from shapquad.backends.trees.routing import Bits
from shapquad.backends.trees.splits import Splits
from shapquad.backends.vectors import Vector, lanes_of, load, lowest_set_bit, select, splat, store

_BITS_PER_WORD = 64
_ONE_FAILURE = 1 << 32  # a live entry's key is its background row + a * _ONE_FAILURE
_SPLIT, _SIDE, _OBEYED, _FIRST_FAILS, _N_LIVE, _N_FORKS = range(6)  # rows of `Scratch.path`


class Scratch(NamedTuple):
    """Working arrays. Level k is the edge below the path's split at depth k - 1."""

    path: Ints
    background_obeyed: Ints  # (levels, words)
    live: Ints  # (levels, background rows, 2): a key, and a mask of the explained rows
    forks: Ints  # (levels, background rows): those that first fail the level's player there
    n_failed: Ints  # (levels, lanes): b
    queue: Ints  # (pairs, 2)
    totals: Floats  # (background rows + 1, lanes): gains for each background row, then losses
    credit_before: Floats  # (levels, lanes)

    @classmethod
    def allocate(cls, n_levels: int, n_background: int, lanes: int) -> "Scratch":
        return cls(
            np.empty((6, n_levels), np.int64),
            np.full((n_levels, -(-n_background // _BITS_PER_WORD)), -1, np.int64),
            np.empty((n_levels, n_background + 1, 2), np.int64),
            np.empty((n_levels, n_background + 1), np.int64),
            np.zeros((n_levels, lanes), np.int32),
            np.empty((n_background * lanes + 1, 2), np.int64),
            np.empty((n_background + 1, lanes)),
            np.empty((n_levels, lanes)),
        )


@inlined
def _running_credit(scratch: Scratch, level: Whole, bits: Bits) -> Vector:
    """The totals so far of the rows that first fail the player on this level's edge."""
    lanes = lanes_of(bits)
    losses = load(scratch.totals, (len(scratch.totals) - 1) * lanes, lanes)
    credit = select(scratch.path[_FIRST_FAILS, level], losses, 0.0)
    for fork in range(scratch.path[_N_FORKS, level]):
        credit += load(scratch.totals, scratch.forks[level, fork] * lanes, lanes)
    return credit


@inlined
def _follow_edge(scratch: Scratch, level: Whole, earlier: int, obeyed: int) -> Whole:
    """List the pairs that stay alive, and their forks, without a branch that depends on them."""
    n_live = n_forks = np.uint64(0)
    for entry in range(scratch.path[_N_LIVE, level - np.uint64(1)]):
        key = scratch.live[level - np.uint64(1), entry, 0]
        other = key & (_ONE_FAILURE - 1)
        word, bit = other >> 6, other & 63
        obeys = scratch.background_obeyed[level, word] >> bit & 1
        forks = (scratch.background_obeyed[earlier, word] >> bit & 1) - obeys
        alive = scratch.live[level - np.uint64(1), entry, 1] & (obeyed | -obeys)
        scratch.live[level, n_live, 0] = key + forks * _ONE_FAILURE
        scratch.live[level, n_live, 1] = alive
        scratch.forks[level, n_forks] = other
        n_live += np.uint64(alive != 0)
        n_forks += np.uint64((alive != 0) & forks)
    scratch.path[_N_LIVE, level], scratch.path[_N_FORKS, level] = n_live, n_forks
    return np.int64(n_live)


@inlined
def _reach_leaf(
    scratch: Scratch, level: Whole, value: float, payoffs: Floats, weights: Any
) -> None:
    """Pay each live pair. An entry with rows left joins the queue again, which saves a branch."""
    n_queued, losses = scratch.path[_N_LIVE, level], len(scratch.totals) - 1
    for entry in range(n_queued):
        scratch.queue[entry, 0] = scratch.live[level, entry, 0]
        scratch.queue[entry, 1] = scratch.live[level, entry, 1]
    head, tail = np.uint64(0), np.uint64(n_queued)
    while head < tail:
        key, alive = scratch.queue[head, 0], scratch.queue[head, 1]
        other, row = key & (_ONE_FAILURE - 1), lowest_set_bit(alive)
        a, b = np.uint64(key >> 32), np.uint64(scratch.n_failed[level, row])
        worth = value * weights[other, row]
        scratch.totals[other, row] += worth * payoffs[a, b, 0]
        scratch.totals[np.uint64(losses), row] += worth * payoffs[a, b, 1]
        alive &= alive - 1
        scratch.queue[tail, 0], scratch.queue[tail, 1] = key, alive
        head += np.uint64(1)
        tail += np.uint64(alive != 0)


@compiled
def walk_pairs(
    splits: Splits,
    piece_starts: Ints,
    targets: Ints,
    payoffs: Floats,
    bits: Bits,
    rows_mask: int,
    background_bits: Ints,
    weights: Floats,
    scratch: Scratch,
    out: Floats,
) -> None:
    """Add the values of one block of rows against some background rows to `out[target]`.

    Args:
        payoffs: [a, b] holds M[a - 1, b] and -M[a, b - 1].
        bits: (conditions,) for the block. `rows_mask` has a bit for each lane that holds a row.
        background_bits: (conditions, words).
        weights: (outputs, background rows, lanes).
    """
    lanes, path, n_background = lanes_of(bits), scratch.path, weights.shape[1]
    path[_OBEYED, 0], path[_N_LIVE, 0] = -1, n_background
    for other in range(n_background):
        scratch.live[0, other, 0], scratch.live[0, other, 1] = other, rows_mask
    for piece in range(len(piece_starts) - 1):
        for other in range(len(scratch.totals)):
            store(scratch.totals, other * lanes, splat(0.0, lanes))
        level, position, side = np.uint64(1), piece_starts[piece], 0
        own_weights = weights[splits[position].output]
        while level:
            split = splits[np.uint64(position)]
            value = split.right_value if side else split.left_value
            is_open = False
            if side < split.n_subtrees or value != 0.0:
                flip = -(np.int64(split.turned) ^ side)
                before = path[_OBEYED, split.earlier]
                obeyed = before & (np.int64(bits[split.condition]) ^ flip)
                for word in range(background_bits.shape[1]):
                    scratch.background_obeyed[level, word] = scratch.background_obeyed[
                        split.earlier, word
                    ] & (background_bits[split.condition, word] ^ flip)
                is_open = _follow_edge(scratch, level, split.earlier, obeyed) > 0
                path[_OBEYED, level], path[_FIRST_FAILS, level] = obeyed, before ^ obeyed
            path[_SPLIT, level], path[_SIDE, level] = position, side
            if is_open:
                at = np.int64(level) * lanes
                n_failed = load(scratch.n_failed, at - lanes, lanes)
                first_fails = path[_FIRST_FAILS, level]
                store(scratch.n_failed, at, select(first_fails, n_failed + 1, n_failed))
                store(scratch.credit_before, at, _running_credit(scratch, level, bits))
                if side < split.n_subtrees:
                    position += 1 + side * splits[np.uint64(position + 1)].size
                    level, side = level + np.uint64(1), 0
                    continue
                _reach_leaf(scratch, level, value, payoffs, own_weights)

            while level:  # close edges, up to the first left one
                position = path[_SPLIT, level]
                if is_open:
                    before_edge = load(scratch.credit_before, np.int64(level) * lanes, lanes)
                    growth = _running_credit(scratch, level, bits) - before_edge
                    at = targets[np.uint64(position)] * lanes
                    store(out, at, load(out, at, lanes) + growth)
                if path[_SIDE, level] == 0:
                    break
                level, is_open = level - np.uint64(1), True
            side = 1
