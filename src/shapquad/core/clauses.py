"""Pair games that are sums of clauses: "add this value if these players are in, and those out".

The clauses of a pair form a tree. Clause i asks whether one player is present, and so cuts the
coalitions that reach it in two: branch 2i + 1 with the player, and branch 2i + 2 without. Branch 0
holds all coalitions. A clause hangs on an earlier branch, and adds its value on branch 2i + 1.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Bools, Floats, Ints
from shapquad.core.pair_games import LANE_MASKS, LANES, Blocks, Cube, PairGames
from shapquad.core.subsets import subset_ranks, subsets_by_last_member
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_empty
from shapquad.jit.compiling import compiled
from shapquad.jit.vectors import (
    add_where,
    count_set_bits,
    doubles_per_register,
    keep_rolled,
    load,
    splat,
    store,
)

CLAUSE = np.dtype(
    [("value", "f8"), ("branch", "u4"), ("player", "u4"), ("output", "u4")], align=True
)
Clauses: TypeAlias = NDArray[Any]
_AT_ONCE = 8 * doubles_per_register()  # the lanes whose totals stay in registers
# A cube is filled in strips of so many coalitions. Wider ones cost more for each clause, and
# narrower ones put a clause in more strips.
_STRIP_BITS = 4
_STRIP = 1 << _STRIP_BITS
_FEW_PLAYERS = 64  # up to which moments for all of them cost less than finding the longest path


class ClausePairGames(PairGames):
    """Pair i has `clauses[starts[i]:starts[i + 1]]`, numbered from its first."""

    def __init__(self, clauses: Clauses, starts: Ints, matters: Bools, n_outputs: int) -> None:
        self._clauses, self._starts = clauses, starts
        self.matters, self._n_outputs = matters, n_outputs
        self._n_branches = 2 * int(np.diff(starts).max(initial=0)) + 1

    def in_blocks(self, blocks: Blocks) -> Floats:
        out = aligned_empty(self._n_outputs, len(blocks.pairs), LANES)
        _fill_blocks(
            self._clauses, self._starts, *blocks, np.empty(self._n_branches, np.int64), out
        )
        return out

    def in_cube(self, cube: Cube) -> Floats:
        out = aligned_empty(self._n_outputs, len(cube.pairs), 1 << cube.n_free)
        branches = np.empty((self._n_branches, 3), np.int64)
        _fill_cubes(self._clauses, self._starts, *cube, LANE_MASKS, branches, out)
        return out

    def values(self, index: Index, order: int, read: Ints) -> Floats:
        out = np.zeros((self._n_outputs, len(self.matters), math.comb(len(read), order)))
        longest = self.matters.shape[1]  # as a path asks about no player twice
        if order > 1 or longest > _FEW_PLAYERS:
            lengths = np.zeros(self._n_branches, np.int64)
            longest = _longest_path(self._clauses, self._starts, lengths)
        moments = _moments(index, longest)
        places = np.searchsorted(read, np.arange(self.matters.shape[1]))
        if order == 1:
            counts = np.zeros((self._n_branches, 2), np.int64)
            totals = np.zeros(counts.shape)
            _add_first_order(self._clauses, self._starts, moments, places, counts, totals, out)
            return out
        subsets, n_subsets = subsets_by_last_member(longest, order)
        given = moments, places, subsets, n_subsets, subset_ranks(len(read), order)
        _add_values(self._clauses, self._starts, *given, np.empty(longest, np.int64), out)
        return out


@lru_cache(maxsize=64)
def _moments(index: Index, longest: int) -> Floats:
    return np.exp(index.log_moments(*np.indices((longest + 1, longest + 1))))


@compiled
def _longest_path(clauses: Clauses, starts: Ints, lengths: Ints) -> int:
    """The most players that a clause asks about. `lengths` is scratch, and 0 for branch 0."""
    longest = 0
    for pair in range(len(starts) - 1):
        for number in range(starts[pair + 1] - starts[pair]):
            length = lengths[clauses[starts[pair] + number].branch] + 1
            lengths[2 * number + 1], lengths[2 * number + 2] = length, length
            longest = max(longest, length)
    return longest


@compiled
def _add_first_order(
    clauses: Clauses,
    starts: Ints,
    moments: Floats,
    places: Ints,
    counts: Ints,
    totals: Floats,
    out: Floats,
) -> None:
    """`_add_values` for single players, without listing each clause's.

    For each branch, `counts` has a and b, and `totals` what the clauses within it give each player
    who must be in, and take from each who must be out.
    """
    for pair in range(len(starts) - 1):
        own = clauses[starts[pair] : starts[pair + 1]]
        for number in range(len(own)):
            clause = own[number]
            inside, outside = np.uint64(2 * number + 1), np.uint64(2 * number + 2)
            a, b = counts[clause.branch, 0], counts[clause.branch, 1]
            counts[inside, 0], counts[inside, 1] = a + 1, b
            counts[outside, 0], counts[outside, 1] = a, b + 1
            totals[inside, 0] = clause.value * moments[np.uint64(a), np.uint64(b)]
            totals[inside, 1] = clause.value * moments[np.uint64(a + 1), np.uint64(max(0, b - 1))]
            totals[outside, 0], totals[outside, 1] = 0.0, 0.0
        for number in range(len(own) - 1, -1, -1):
            clause = own[np.uint64(number)]
            inside, outside = totals[np.uint64(2 * number + 1)], totals[np.uint64(2 * number + 2)]
            out[clause.output, pair, np.uint64(places[clause.player])] += inside[0] - outside[1]
            totals[clause.branch, 0] += inside[0] + outside[0]
            totals[clause.branch, 1] += inside[1] + outside[1]


@compiled
def _add_values(
    clauses: Clauses,
    starts: Ints,
    moments: Floats,
    places: Ints,
    subsets: Ints,
    n_subsets: Ints,
    ranks: Ints,
    path: Ints,
    out: Floats,
) -> None:
    """A clause that needs a players in and b out gives a subset with i and j of those

        value * (-1)^j * moments[a - i, b - j]

    `path` is scratch for those players, each as twice its place, plus 1 if it must be present.
    """
    order = subsets.shape[1]
    for pair in range(len(starts) - 1):
        own = clauses[starts[pair] : starts[pair + 1]]
        for number in range(len(own)):
            branch, length, n_in = 2 * number + 1, 0, 0
            while branch:
                above = own[np.uint64((branch - 1) >> 1)]
                entry, at = 2 * places[above.player] + (branch & 1), length
                while at > 0 and path[at - 1] > entry:  # ranks need them sorted
                    path[at], at = path[at - 1], at - 1
                path[at], n_in = entry, n_in + (branch & 1)
                branch, length = int(above.branch), length + 1
            value, totals = own[number].value, out[own[number].output, pair]
            for subset in range(n_subsets[length]):
                rank, i = 0, 0
                for member in range(order):
                    entry = path[np.uint64(subsets[subset, member])]
                    rank, i = rank + ranks[member, np.uint64(entry >> 1)], i + (entry & 1)
                j = order - i
                moment = moments[np.uint64(n_in - i), np.uint64(length - n_in - j)]
                totals[np.uint64(rank)] += value * (1 - 2 * (j & 1)) * moment


@compiled
def _fill_blocks(
    clauses: Clauses,
    starts: Ints,
    pairs: Ints,
    slots: Ints,
    present: Ints,
    reached: Ints,
    out: Floats,
) -> None:
    """`reached` is scratch for the lanes that reach each branch."""
    n_outputs, n_blocks, _ = out.shape
    reached[0] = -1
    for block in range(n_blocks):
        pair = np.uint64(pairs[block])
        first = np.uint64(starts[pair])
        count = np.uint64(starts[pair + np.uint64(1)]) - first
        for number in range(count):
            keep_rolled()
            clause = clauses[first + number]
            here = reached[clause.branch]
            with_player = here & present[block, np.uint32(slots[pair, clause.player])]
            reached[np.uint64(2 * np.int64(number) + 1)] = with_player
            reached[np.uint64(2 * np.int64(number) + 2)] = here ^ with_player
        for lane in range(0, LANES, _AT_ONCE):
            at, total, current = block * LANES + lane, splat(0.0, _AT_ONCE), np.uint32(0)
            for output in range(n_outputs):
                keep_rolled()
                store(out, output * n_blocks * LANES + at, total)
            for number in range(count):
                clause = clauses[first + number]
                if clause.output != current:  # the total stays in registers for a run of one output
                    store(out, current * n_blocks * LANES + at, total)
                    current = clause.output
                    total = load(out, current * n_blocks * LANES + at, _AT_ONCE)
                lanes = reached[np.uint64(2 * np.int64(number) + 1)]
                total = add_where(lanes >> lane, total, clause.value)
            store(out, current * n_blocks * LANES + at, total)


@compiled
def _fill_cubes(
    clauses: Clauses,
    starts: Ints,
    pairs: Ints,
    slots: Ints,
    n_free: int,
    fixed: int,
    lane_masks: Ints,
    branches: Ints,
    out: Floats,
) -> None:
    """The first slots pick a lane, and the others a strip, whose number has a bit for each.

    A branch is the lanes that reach it, the bits A that a strip must have, and the bits B that it
    must lack. "All of A and none of B" is the sum over T within B of (-1)^|T| "all of A + T". So a
    clause goes to those few strips, and one sum over subsets then spreads all clauses at once.
    """
    n_outputs, n_pairs, size = out.shape
    n_bits = n_free - _STRIP_BITS
    branches[0, 0], branches[0, 1], branches[0, 2] = -1, 0, 0
    for position in range(n_pairs):
        for output in range(n_outputs):
            for at in range(0, size, _STRIP):
                store(out, (output * n_pairs + position) * size + at, splat(0.0, _STRIP))
        pair = pairs[position]
        own, slot_of = clauses[starts[pair] : starts[pair + 1]], slots[pair]
        for number in range(len(own)):
            clause = own[number]
            slot = slot_of[clause.player]
            inside, outside = np.uint64(2 * number + 1), np.uint64(2 * number + 2)
            bit = np.int64((slot >= _STRIP_BITS) & (slot < n_free)) << ((slot - _STRIP_BITS) & 63)
            picks_lane = np.int64(slot < _STRIP_BITS)
            mask = lane_masks[np.uint64(slot) % np.uint64(_STRIP_BITS)] & -picks_lane
            mask |= -((fixed >> ((slot - n_free) & 63)) & np.int64(slot >= n_free))
            here, needed = branches[clause.branch, 0], branches[clause.branch, 1]
            barred = branches[clause.branch, 2]
            lanes = here & (mask | -np.int64(bit != 0))
            branches[inside, 0], branches[outside, 0] = lanes, here & ~mask
            branches[inside, 1], branches[outside, 1] = needed | bit, needed
            branches[inside, 2], branches[outside, 2] = barred, barred | bit
            first, extra = (clause.output * n_pairs + position) * size, barred
            while True:
                at = first + (needed | bit | extra) * _STRIP
                value = clause.value * (1 - 2 * (count_set_bits(extra) & 1))
                store(out, at, add_where(lanes, load(out, at, _STRIP), value))
                if extra == 0:
                    break
                extra = (extra - 1) & barred
        for output in range(n_outputs):
            first = (output * n_pairs + position) * size
            for bit in range(n_bits):
                for half in range(size // _STRIP // 2):
                    without = first + (half + (half >> bit << bit)) * _STRIP
                    at = without + (_STRIP << bit)
                    store(out, at, load(out, at, _STRIP) + load(out, without, _STRIP))
