"""Trees as clauses, for one explained row against one background row.

A row *allows* an edge if it takes that edge, and all earlier ones of the same player on the path. A
hybrid of two rows can take an edge that either allows. So it has a choice only at a *fork*, where
each row allows another edge, and there it follows the explained row if the player is present.

Let a branch's default be the leaf that it reaches if all further forks find their player absent. A
fork is then one clause: if its player is present, one default takes the place of the other. The
walk adds each leaf to the branch that reaches it, and the defaults are summed once for all trees.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapquad.arrays import Bools, Floats, Ints, Matrix, starts_of
from shapquad.core.clauses import CLAUSE, ClausePairGames, Clauses
from shapquad.core.pair_games import LANES, PairCosts, PairGames
from shapquad.core.threads import finish_step
from shapquad.jit.aligned import aligned_zeros
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import load, lowest_set_bit, store
from shapquad.memory import require_memory
from shapquad.trees.flatten import Splits
from shapquad.trees.forest import Forest
from shapquad.trees.route import Bits, route_blocks, to_blocks

_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / golden ratio, which spreads the top bits
_HASH_BITS = 15  # enough for the clauses of a boosted model's 64 pairs

# A clause of one of a block's pairs. Its key holds its branch, its player and its pair's lane.
# Until they are sorted, clauses and their branches are numbered across the whole block.
_FOUND = np.dtype([("key", "u8"), ("number", "u4"), ("output", "u4")])
_BRANCH_SHIFT, _PLAYER_SHIFT = 34, 6
# The masks of an edge on the path: the lanes whose rows allow it, those that reach it, and those
# that have met a fork.
_EDGE = np.dtype([("by_row", "i8"), ("by_other", "i8"), ("reached", "i8"), ("forked", "i8")])


class ForkScratch(NamedTuple):
    """The first two have an entry at 2 * depth + is_right for the edge that leads to a split."""

    edges: NDArray[Any]
    branches: Ints  # each lane's branch
    recent: Ints  # the last position in `found` for each hash. One that is stale costs only time
    found: NDArray[Any]
    totals: Floats  # of the leaves that each branch reaches without a further fork
    leaves: Floats  # a split's right and left value, so that choosing one takes no jump


def count_forks(forest: Forest) -> float:
    """About how many a pair of unrelated rows meets: 0.3 n^0.55 in a tree of n splits."""
    return 0.3 * float((forest.splits["size"][forest.roots] ** 0.55).sum())


def pair_costs(forest: Forest) -> PairCosts:
    n_forks = count_forks(forest)
    return PairCosts(500 + 5 * n_forks, 0.5 * forest.n_outputs, 0.02 * n_forks)


def pair_games(forest: Forest, rows: Matrix, others: Matrix) -> PairGames:
    # One row is the same in every block, so one block of it is routed.
    by_pair = np.repeat(rows, len(others) if len(rows) > 1 else LANES, axis=0)
    row_bits, other_bits = (
        route_blocks(forest.conditions, forest.words, to_blocks(each, LANES))
        for each in (by_pair, np.tile(others, (len(rows), 1)))
    )

    def find(block: int, roots: Ints, scratch: ForkScratch) -> int:
        own = row_bits[block % len(row_bits)]
        return _find_clauses(forest.splits, roots, own, other_bits[block], scratch)

    return collect_clauses(forest, len(rows) * len(others), forest.depth, find)


def collect_clauses(
    forest: Forest, n_pairs: int, depth: int, find: Callable[[int, Ints, ForkScratch], int]
) -> PairGames:
    """The pairs go through the trees 64 at a time, one to a lane.

    `find` takes a block's number and the trees' roots, and visits splits down to this `depth`. It
    returns how many clauses it found, or -1 if the scratch is too small.
    """
    roots = forest.roots[np.argsort(forest.splits["output"][forest.roots], kind="stable")]
    scratch = _scratch(depth, LANES * (1 + int(2 * count_forks(forest))))
    matters = np.zeros((n_pairs, forest.n_players), bool)
    counts, starts = np.zeros(n_pairs, np.int64), np.empty(LANES, np.int64)
    clauses, end = np.empty(0, CLAUSE), 0
    for block, first in enumerate(range(0, n_pairs, LANES)):
        while True:
            scratch.edges["reached"][0] = (
                ~(-1 << n_pairs - first) if n_pairs - first < LANES else -1
            )
            if (n_found := find(block, roots, scratch)) >= 0:
                break
            n_bytes = 4 * (scratch.found.nbytes + scratch.totals.nbytes)
            require_memory(n_bytes, "The forks of these trees", "Use smaller trees")
            scratch = _scratch(depth, 2 * len(scratch.found))
        start, end = end, end + n_found
        if end > len(clauses):  # room for twice what all pairs would have at this rate
            room = 2 * end * -(-n_pairs // LANES) // (block + 1)
            earlier, clauses = clauses, np.empty(room, CLAUSE)
            clauses[:start] = earlier[:start]
        lanes = counts[first : first + LANES], starts, matters[first : first + LANES]
        _sort_by_lane(scratch.found, scratch.totals, *lanes, clauses[start:end])
        finish_step()
    return ClausePairGames(clauses[:end], starts_of(counts), matters, forest.n_outputs)


def _scratch(depth: int, n_found: int) -> ForkScratch:
    n_levels = 2 * depth + 4
    edges = np.full(4 * n_levels, -1).view(_EDGE)
    edges["forked"] = 0
    branches, recent = aligned_zeros(n_levels * LANES // 2), np.zeros(2**_HASH_BITS, np.uint32)
    found, totals = np.empty(n_found, _FOUND), np.zeros(2 * n_found + 1)
    return ForkScratch(edges, branches.view(np.uint32), recent, found, totals, np.zeros(2))


@compiled
def _find_clauses(
    splits: Splits, roots: Ints, row_bits: Bits, other_bits: Bits, scratch: ForkScratch
) -> int:
    n_found: Any = np.int64(0)  # with a plain 0, the helpers would compile twice
    for root in roots:
        position, end = root, root + splits[root].size
        while position < end:
            split = splits[np.uint64(position)]
            if not reached_lanes(split.depth, split.is_right, scratch):
                position += split.size
                continue
            if n_found + LANES > len(scratch.found):
                return -1
            flip = -np.int64(split.is_swapped)
            row_left = np.int64(row_bits[split.condition]) ^ flip
            other_left = np.int64(other_bits[split.condition]) ^ flip
            position, n_found = position + 1, visit(split, row_left, other_left, n_found, scratch)
    return n_found


@inlined
def reached_lanes(depth: int, is_right: int, scratch: ForkScratch) -> int:
    return scratch.edges[np.uint64(2 * depth + is_right)].reached


@inlined
def visit(split: Any, row_left: Any, other_left: Any, n_found: int, scratch: ForkScratch) -> int:
    """Take the lanes through a split, given those in which each row goes left.

    Returns the new number of the block's clauses.
    """
    edges, branches, level = scratch.edges, scratch.branches, 2 * np.int64(split.depth)
    edge, own = edges[np.uint64(level)], edges[np.uint64(level + split.is_right)]
    left, right = edges[np.uint64(level + 2)], edges[np.uint64(level + 3)]
    edge.by_row, edge.by_other, reached = own.by_row, own.by_other, own.reached
    earlier = edges[np.uint64(2 * split.earlier)]
    left.by_row, left.by_other = earlier.by_row & row_left, earlier.by_other & other_left
    right.by_row, right.by_other = earlier.by_row ^ left.by_row, earlier.by_other ^ left.by_other
    left.reached = reached & (left.by_row | left.by_other)
    right.reached = reached & (right.by_row | right.by_other)
    forks, totals = left.reached & right.reached, scratch.totals
    left.forked = right.forked = forked = own.forked | forks
    here, below = (level + split.is_right) * LANES, (level + 2) * LANES
    n_subtrees = split.n_subtrees
    if n_subtrees:
        same = load(branches, here, LANES)
        store(branches, below, same)
        store(branches, below + LANES, same)
    # A leaf that is reached without any fork is the same for every coalition, and is left out.
    passing = (reached & forked & ~forks) * (n_subtrees < 2)
    values, goes_left, is_present_left = scratch.leaves, left.reached, left.by_row
    values[0], values[1] = right_value, left_value = split.right_value, split.left_value
    while passing:
        lane, passing = lowest_set_bit(passing), passing & (passing - 1)
        totals[branches[np.uint64(here + lane)]] += values[np.uint64(goes_left >> lane & 1)]
    asks = np.int64(split.player), split.output
    while forks:
        lane, forks = lowest_set_bit(forks), forks & (forks - 1)
        found, n_found = _clause_of(asks, branches[np.uint64(here + lane)], lane, n_found, scratch)
        without, side = 2 * np.int64(found) + 2, is_present_left >> lane & 1
        if n_subtrees:
            branches[np.uint64(below + lane)] = without - side
            branches[np.uint64(below + LANES + lane)] = without - 1 + side
        if n_subtrees < 2:
            totals[np.uint64(without - side)] += left_value
            totals[np.uint64(without - 1 + side)] += right_value
    return n_found


@inlined
def _clause_of(
    asks: Any, branch: int, lane: int, n_found: int, scratch: ForkScratch
) -> tuple[Any, int]:
    """The position of a fork's clause, and the new `n_found`. Forks that ask the same share one.

    `asks` is the fork's player and output. Whether a clause is new is random, so it is always
    written, and kept only if it is.
    """
    player, output = asks
    key = np.uint64(np.int64(branch) << _BRANCH_SHIFT | player << _PLAYER_SHIFT | lane)
    slot, free = key * _HASH_FACTOR >> np.uint64(64 - _HASH_BITS), np.uint64(n_found)
    at = np.uint64(scratch.recent[slot])
    old, new = scratch.found[at], scratch.found[free]
    is_new = (old.key != key) | (old.output != output) | (at >= free)
    new.key, new.output = key, output
    at = free if is_new else at
    scratch.recent[slot] = at
    return at, n_found + is_new


@compiled
def _sort_by_lane(
    found: NDArray[Any],
    totals: Floats,
    counts: Ints,
    starts: Ints,
    matters: Bools,
    clauses: Clauses,
) -> None:
    """Fill each lane's `counts` and `matters`, and the `clauses`. `totals` are cleared again."""
    for position in range(len(clauses)):
        lane = found[position].key % np.uint64(LANES)
        found[position].number = counts[lane]
        counts[lane] += 1
    start = 0
    for own in range(len(counts)):
        starts[own], start = start, start + counts[own]
    for position in range(len(clauses) - 1, -1, -1):
        given, inside = found[np.uint64(position)], np.uint64(2 * position + 1)
        key: Any = np.int64(given.key)
        lane, player = np.uint64(key & LANES - 1), (key & (1 << _BRANCH_SHIFT) - 1) >> _PLAYER_SHIFT
        branch, outside = key >> _BRANCH_SHIFT, inside + np.uint64(1)
        clause = clauses[np.uint64(starts[lane] + given.number)]
        # Later clauses hang on earlier ones, so both of this one's totals are defaults by now.
        clause.value = totals[inside] - totals[outside]
        totals[np.uint64(branch)] += totals[outside]
        totals[inside], totals[outside] = 0.0, 0.0
        parent = found[np.uint64(max(0, branch - 1) >> 1)]
        clause.branch = (2 * parent.number + 2 - (branch & 1)) * (branch > 0)
        clause.player, clause.output = player, given.output
        matters[lane, np.uint64(player)] = True
