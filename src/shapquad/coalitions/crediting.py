"""From the worths of coalitions to an index. The enumerator and the sampler both end here.

Among m players, the index of a subset T of r players is the sum over all coalitions S of

    v(S) (-1)^(r - i) M[s - i, m - r - (s - i)]         s = |S|, and i = |S and T|

where M[a, b] is the mean of t^a (1 - t)^b under the index.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints
from shapquad.core.pair_games import HALF, LANE_BITS, LANES
from shapquad.core.subsets import subset_ranks, subsets_by_last_member
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vector_maths import lane_sum
from shapquad.jit.vectors import Vector, add_where, fma, load, splat, store

_BLOCKS_AT_ONCE = 16  # whose weighted worths stay in the first-level cache for all subsets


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
    worths: Floats, weighing: Weighing, movers: Movers, pairs: Ints, n_read: int, out: Floats
) -> None:
    """Add (outputs, units, lanes) worths of these pairs to `out`, (units, subsets, outputs).

    Its subsets are all those of the `n_read` players that the model reads, in lexical order.
    """
    order, counts = weighing.weights.shape[1] - 1, movers.counts[pairs]
    subsets, n_subsets = subsets_by_last_member(int(counts.max()), order)
    weighted = aligned_empty(_BLOCKS_AT_ONCE, order, LANES)
    given = subsets, n_subsets[counts], movers.members[pairs], subset_ranks(n_read, order)
    _add_credit(worths, *weighing, *given, weighted, np.empty(order + 1, np.int64), out)


@inlined
def _add_block(lanes: int, total: Vector, blocks: Floats, block: int) -> Vector:
    """Add these lanes of a block to a total of half its width, which any processor can hold."""
    total = add_where(lanes, total, load(blocks, block * LANES, HALF))
    return add_where(lanes >> HALF, total, load(blocks, block * LANES + HALF, HALF))


@compiled
def _add_credit(
    worths: Floats,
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
    for line in range(n_outputs * n_units):
        output, unit = line // n_units, line % n_units
        lanes_of, own_weights = present[unit % len(present)], weights_of[unit % len(weights_of)]
        for first in range(0, n_blocks, _BLOCKS_AT_ONCE):
            count, without = min(_BLOCKS_AT_ONCE, n_blocks - first), splat(0.0, LANES)
            for block in range(count):
                worth = load(worths, line * size + (first + block) * LANES, LANES)
                at = own_weights[first + block] * (order + 1) * LANES
                without = fma(worth, load(weights, at, LANES), without)
                for i in range(order):
                    more = load(weights, at + (i + 1) * LANES, LANES) - load(
                        weights, at + i * LANES, LANES
                    )
                    store(weighted, (block * order + i) * LANES, worth * more)
            start = lane_sum(without)
            for subset in range(n_subsets[unit]):
                total = splat(0.0, HALF)
                if order == 1:
                    for block in range(count):
                        lanes = lanes_of[np.uint64(first + block), np.uint64(subset)]
                        total = _add_block(lanes, total, weighted, block)
                for block in range(count if order > 1 else 0):
                    at_least[0] = -1
                    for member in range(order):
                        lanes = lanes_of[first + block, subsets[subset, member]]
                        at_least[member + 1] = 0
                        for i in range(member + 1, 0, -1):
                            at_least[i] |= at_least[i - 1] & lanes
                    for i in range(order):
                        total = _add_block(at_least[i + 1], total, weighted, block * order + i)
                rank = 0
                for member in range(order):
                    rank += ranks[member, members[unit, subsets[subset, member]]]
                out[unit, rank, output] += start + lane_sum(total)
