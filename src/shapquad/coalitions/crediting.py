"""From the worths of coalitions to an index. The enumerator and the sampler both end here.

Among m players, the index of a subset T of r players is the sum over all coalitions S of

    v(S) (-1)^(r - i) M[s - i, m - r - (s - i)]         s = |S|, and i = |S and T|

where M[a, b] is the mean of t^a (1 - t)^b under the index.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.core.pair_games import LANE_BITS, LANES
from shapquad.core.subsets import subset_ranks, subsets_by_last_member
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import lane_sum
from shapquad.jit.vectors import Vector, add_where, fma, keep_rolled, load, splat, store

_BLOCKS_AT_ONCE = 16  # whose weighted worths stay in the first-level cache for all subsets
_PART = 16  # the lanes of a total. More would take longer to sum across, and to compile.


class Movers(NamedTuple):
    """The players who matter in each pair, numbered from 0 as its *slots*.

    Attributes:
        counts: How many there are.
        slots: (n_pairs, n_players) each player's slot, or -1.
        members: (n_pairs, slots) each slot's position among the players that the model reads.
    """

    counts: Ints
    slots: Ints
    members: Ints

    @classmethod
    def of(cls, matters: Bools, read: Ints) -> Movers:
        counts, slots = np.empty(len(matters), np.int64), np.empty(matters.shape, np.int32)
        width = max(LANE_BITS, int(matters.any(axis=0).sum()))
        members = np.zeros((len(matters), width + 1), np.int64)
        positions = np.searchsorted(read, np.arange(matters.shape[1]))
        _number_slots(matters, positions, counts, slots, members)
        return cls(counts, slots, members[:, : max(LANE_BITS, counts.max(initial=0))])


@compiled
def _number_slots(
    matters: Bools, positions: Ints, counts: Ints, slots: Ints, members: Ints
) -> None:
    """Which players matter is random, so each is written to the next slot, and kept if it does."""
    for pair in range(len(matters)):
        count = 0
        for player in range(len(positions)):
            keep_rolled()
            members[pair, np.uint64(count)] = positions[player]
            slots[pair, player] = (count + 1) * matters[pair, player] - 1
            count += matters[pair, player]
        counts[pair] = count


class Weighing(NamedTuple):
    """What the lanes of some units count for. A unit is a run of blocks of one pair.

    Attributes:
        present: (units or 1, blocks, slots) the lanes in which each slot is present.
        weights: (any, order + 1, LANES) each lane's factor of v(S), for each i.
        weights_of: (units or 1, blocks) each block's position in `weights`.
    """

    present: Ints
    weights: Floats
    weights_of: Ints


def log_weights(index: Index, order: int, n_players: int) -> Floats:
    """(order + 1, n_players + 1): the logarithm of M for each i and s, or -inf if there is no S."""
    outside = np.arange(n_players + 1) - np.arange(order + 1)[:, None]
    others = n_players - order
    exists = (outside >= 0) & (outside <= others)
    logs = np.full(outside.shape, -np.inf)
    logs[exists] = index.log_moments(outside[exists], others - outside[exists])
    return logs


def signs(order: int) -> Floats:
    """(order + 1, 1): (-1)^(r - i) for each i."""
    return np.where(np.arange(order, -1, -1)[:, None] % 2, -1.0, 1.0)


def add_credit(
    worths: Floats,
    weighing: Weighing,
    movers: Movers,
    pairs: Ints,
    n_read: int,
    out: Floats,
    bonus: Floats | None = None,
) -> None:
    """Add (outputs, units, lanes) worths of these pairs to `out`, (units, subsets, outputs).

    Its subsets are all those of the `n_read` players that the model reads, in lexical order. Each
    subset of a pair's movers also gets the (outputs, units) `bonus`.
    """
    bonus = np.zeros(worths.shape[:2]) if bonus is None else bonus
    order, counts = weighing.weights.shape[1] - 1, movers.counts[pairs]
    subsets, n_subsets = subsets_by_last_member(int(counts.max()), order)
    weighted = aligned_empty(_BLOCKS_AT_ONCE, order, LANES)
    given = subsets, n_subsets[counts], movers.members[pairs], subset_ranks(n_read, order)
    _add_credit(worths, bonus, *weighing, *given, weighted, np.empty(order + 1, np.int64), out)


@inlined
def _add_block(lanes: int, total: Vector, blocks: Floats, block: int) -> Vector:
    """Add these lanes of a block to a total of `_PART` lanes."""
    for lane in range(0, LANES, _PART):
        total = add_where(lanes >> lane, total, load(blocks, block * LANES + lane, _PART))
    return total


@compiled
def _add_credit(
    worths: Floats,
    bonus: Floats,
    present: Ints,
    weights: Floats,
    weights_of: Ints,
    subsets: Ints,
    n_subsets: Ints,
    members: Ints,
    ranks: Ints,
    weighted: Floats,
    at_least: Ints,
    out: Floats,
) -> None:
    """A lane starts from its worth with i = 0, and `weighted` has what each further member adds.

    `at_least` is scratch for the lanes that hold at least i members of a subset.
    """
    n_outputs, n_units, size = worths.shape
    order, n_blocks = subsets.shape[1], size // LANES
    for unit in range(n_units):
        lanes_of, own_weights = present[unit % len(present)], weights_of[unit % len(weights_of)]
        for output in range(n_outputs):
            for first in range(0, n_blocks, _BLOCKS_AT_ONCE):
                count, without = min(_BLOCKS_AT_ONCE, n_blocks - first), splat(0.0, _PART)
                start = (output * n_units + unit) * size + first * LANES
                for part in range(0, count * LANES, _PART):
                    block, lane = part >> LANE_BITS, part & LANES - 1
                    worth = load(worths, start + part, _PART)
                    at = own_weights[np.uint64(first + block)] * (order + 1) * LANES + lane
                    without = fma(worth, load(weights, at, _PART), without)
                    for i in range(order):
                        keep_rolled()
                        more = load(weights, at + LANES, _PART) - load(weights, at, _PART)
                        store(weighted, (block * order + i) * LANES + lane, worth * more)
                        at += LANES
                common = lane_sum(without) + (0.0 if first else bonus[output, unit])
                for subset in range(n_subsets[unit]):
                    total, rank = splat(0.0, _PART), np.int64(0)
                    for block in range(count):
                        keep_rolled()
                        if order == 1:
                            lanes = lanes_of[np.uint64(first + block), np.uint64(subset)]
                            total = _add_block(lanes, total, weighted, block)
                            continue
                        at_least[0] = -1
                        for member in range(order):
                            lanes = lanes_of[
                                np.uint64(first + block), np.uint64(subsets[subset, member])
                            ]
                            at_least[member + 1] = 0
                            for i in range(member + 1, 0, -1):
                                keep_rolled()
                                at_least[np.uint64(i)] |= at_least[np.uint64(i - 1)] & lanes
                        for i in range(order):
                            keep_rolled()
                            total = _add_block(at_least[i + 1], total, weighted, block * order + i)
                    for member in range(order):
                        keep_rolled()
                        slot = np.uint64(subsets[subset, member])
                        rank += ranks[member, np.uint64(members[unit, slot])]
                    out[unit, np.uint64(rank), output] += common + lane_sum(total)
