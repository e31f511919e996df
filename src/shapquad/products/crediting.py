"""Adds weight * (o - z) * integral of each slot to the subset of that slot and the heads."""

from numpy import uintp  # as an index, it spares Numba the test for a negative one

from shapquad.arrays import Floats, Ints
from shapquad.jit.compiling import inlined
from shapquad.jit.vector_maths import lane_sum
from shapquad.jit.vectors import Vector, fma, load, splat, store
from shapquad.products.layout import LANES, Pair, Scratch


@inlined
def credit_shared(
    weight: Vector,
    first: int,
    end: int,
    ranks: Ints,
    pair: Pair,
    scratch: Scratch,
    out: Floats,
    output: int,
) -> None:
    """For slots that hold the same player in every lane, and so are in the players' order."""
    if len(scratch.sums):
        for slot in range(end):
            at = (output * end + slot) * LANES
            store(
                scratch.sums, at, fma(weight, _value(slot, scratch), load(scratch.sums, at, LANES))
            )
        return
    last = len(ranks) - 1
    head_rank = 0
    for member in range(last):
        head_rank += ranks[member, pair.slot_players[scratch.heads[member] * LANES]]
    for slot in range(first, end):
        rank = head_rank + ranks[last, uintp(pair.slot_players[uintp(slot * LANES)])]
        out[output, uintp(rank)] += lane_sum(weight * _value(slot, scratch))


@inlined
def empty_sums(n_shared: int, pair: Pair, scratch: Scratch, out: Floats) -> None:
    """Move what `credit_shared` has kept to `out`, (n_outputs, n_players)."""
    for output in range(len(out) if len(scratch.sums) else 0):
        for slot in range(n_shared):
            at = (output * n_shared + slot) * LANES
            out[output, pair.slot_players[slot * LANES]] += lane_sum(load(scratch.sums, at, LANES))
            store(scratch.sums, at, splat(0.0, LANES))


@inlined
def credit_own(
    weight: Vector, first: int, end: int, ranks: Ints, pair: Pair, scratch: Scratch, out: Floats
) -> None:
    """For slots in which each lane has a player of its own."""
    order, values = len(ranks), scratch.prefixes  # the prefixes have served their purpose
    for slot in range(first, end):
        store(values, 0, weight * _value(slot, scratch))
        scratch.heads[order - 1] = slot
        for lane in range(LANES):
            if order == 1:  # past its last slot, a lane adds 0 to some earlier player
                out[uintp(pair.slot_players[uintp(slot * LANES + lane)])] += values[lane]
            elif slot < pair.slot_ends[lane]:
                out[_rank(lane, ranks, pair, scratch)] += values[lane]


@inlined
def _value(slot: int, scratch: Scratch) -> Vector:
    return load(scratch.change, slot * LANES, LANES) * load(scratch.integrals, slot * LANES, LANES)


@inlined
def _rank(lane: int, ranks: Ints, pair: Pair, scratch: Scratch) -> int:
    """The position of the subset in `scratch.heads`, whose players come in any order."""
    rank = 0
    for member in range(len(ranks)):
        player = pair.slot_players[scratch.heads[member] * LANES + lane]
        n_lower = 0
        for other in range(len(ranks)):
            n_lower += pair.slot_players[scratch.heads[other] * LANES + lane] < player
        rank += ranks[n_lower, player]
    return rank
