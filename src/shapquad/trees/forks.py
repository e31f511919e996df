"""Trees as clauses, for one explained row against one background row.

A row *allows* an edge if it takes that edge, and all earlier ones of the same player on the path. A
hybrid of two rows can take an edge that either allows. So it has a choice only at a *fork*, where
each row allows another edge, and there it follows the explained row if the player is present.

Let a branch's default be the leaf that it reaches if all further forks find their player absent. A
fork is then one clause: if its player is present, one default takes the place of the other.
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
from shapquad.jit.vectors import count_set_bits, load, lowest_set_bit, select, store
from shapquad.memory import require_memory
from shapquad.trees.flatten import Splits
from shapquad.trees.forest import Forest
from shapquad.trees.route import Bits, route_blocks, to_blocks

_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / golden ratio, which spreads the top bits
_HASH_BITS = 15  # enough for the clauses of a boosted model's 64 pairs

# A clause of one of a block's pairs. Its key holds its branch, its player and its pair's lane.
_FOUND = np.dtype([("key", "u8"), ("value", "f8"), ("number", "u4"), ("output", "u4")])
_BRANCH_SHIFT, _PLAYER_SHIFT = 34, 6
# The masks of an edge on the path: the lanes whose rows allow it, and those that reach it.
_EDGE = np.dtype([("by_row", "i8"), ("by_other", "i8"), ("reached", "i8")])
# A split that some lane reaches, the lanes that fork there, and those whose default goes left.
_VISIT = np.dtype([("position", "i8"), ("forks", "i8"), ("default_left", "i8")])


class ForkScratch(NamedTuple):
    """The first three have an entry at 2 * depth + is_right for the edge that leads to a split."""

    edges: NDArray[Any]
    branches: Ints  # each lane's branch
    defaults: Floats  # each lane's default
    visits: NDArray[Any]
    found_at: Ints  # for each fork of a tree, its clause's position in `found`
    recent: Ints  # the last such position for each hash. One that is stale costs only time
    found: NDArray[Any]
    counts: Ints  # of each lane's clauses


def count_forks(forest: Forest) -> float:
    """About how many a pair of unrelated rows meets: 0.3 n^0.55 in a tree of n splits."""
    return 0.3 * float((forest.splits["size"][forest.roots] ** 0.55).sum())


def pair_costs(forest: Forest) -> PairCosts:
    n_forks = count_forks(forest)
    return PairCosts(500 + 5 * n_forks, 0.5 * forest.n_outputs, 0.02 * n_forks)


def pair_games(forest: Forest, rows: Matrix, others: Matrix) -> PairGames:
    row_bits, other_bits = (
        route_blocks(forest.conditions, forest.words, to_blocks(each, LANES))
        for each in (np.repeat(rows, len(others), axis=0), np.tile(others, (len(rows), 1)))
    )

    def find(block: int, roots: Ints, scratch: ForkScratch) -> int:
        return _find_clauses(forest.splits, roots, row_bits[block], other_bits[block], scratch)

    return collect_clauses(forest, len(rows) * len(others), forest.depth, find)


def collect_clauses(
    forest: Forest, n_pairs: int, depth: int, find: Callable[[int, Ints, ForkScratch], int]
) -> PairGames:
    """The pairs go through the trees 64 at a time, one to a lane.

    `find` takes a block's number and the trees' roots, and visits splits down to this `depth`. It
    returns how many clauses it found, or -1 if the scratch is too small.
    """
    roots = forest.roots[np.argsort(forest.splits["output"][forest.roots], kind="stable")]
    n_visits = int(forest.splits["size"][roots].max(initial=0))
    # Levels beyond the trees' own make them visit subtrees again. Unused room costs nothing.
    room = 1 if depth == forest.depth else 8
    scratch = _scratch(depth, room * n_visits, LANES * (1 + int(2 * count_forks(forest))))
    matters = np.zeros((n_pairs, forest.n_players), bool)
    counts, clauses = np.empty(n_pairs, np.int64), []
    for block, first in enumerate(range(0, n_pairs, LANES)):
        own = slice(first, first + LANES)
        while True:
            scratch.edges["reached"][0] = (
                ~(-1 << n_pairs - first) if n_pairs - first < LANES else -1
            )
            scratch.counts[:] = 0
            if (n_found := find(block, roots, scratch)) >= 0:
                break
            n_bytes = 4 * (scratch.found.nbytes + scratch.found_at.nbytes)
            require_memory(n_bytes, "The forks of these trees", "Use smaller trees")
            scratch = _scratch(depth, 2 * len(scratch.visits), 2 * len(scratch.found))
        counts[own] = scratch.counts[: len(counts[own])]
        clauses.append(np.empty(n_found, CLAUSE))
        _sort_by_lane(scratch.found, scratch.counts, clauses[-1], matters[own])
        finish_step()
    joined = np.concatenate([each.view(np.uint64) for each in clauses]).view(CLAUSE)
    return ClausePairGames(joined, starts_of(counts), matters, forest.n_outputs)


def _scratch(depth: int, n_visits: int, n_found: int) -> ForkScratch:
    n_levels = 2 * depth + 4
    return ForkScratch(
        np.full(3 * n_levels, -1).view(_EDGE),
        aligned_zeros(n_levels * LANES // 2).view(np.uint32),
        aligned_zeros(n_levels * LANES),
        np.empty(n_visits, _VISIT),
        np.empty(LANES * n_visits, np.uint32),
        np.zeros(2**_HASH_BITS, np.uint32),
        np.empty(n_found, _FOUND),
        np.empty(LANES, np.int64),
    )


@compiled
def _find_clauses(
    splits: Splits, roots: Ints, row_bits: Bits, other_bits: Bits, scratch: ForkScratch
) -> int:
    n_found = 0
    for root in roots:
        position, end, n_visits, n_forks = root, root + splits[root].size, 0, 0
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
            scratch.visits[np.uint64(n_visits)].position = position
            n_forks, n_found = visit(
                split, row_left, other_left, n_visits, n_forks, n_found, scratch
            )
            position, n_visits = position + 1, n_visits + 1
        add_values(splits, n_visits, n_forks, scratch)
    return n_found


@inlined
def reached_lanes(depth: int, is_right: int, scratch: ForkScratch) -> int:
    return scratch.edges[np.uint64(2 * depth + is_right)].reached


@inlined
def visit(
    split: Any,
    row_left: Any,
    other_left: Any,
    n_visits: int,
    n_forks: int,
    n_found: int,
    scratch: ForkScratch,
) -> tuple[int, int]:
    """Take the lanes through a split, given those in which each row goes left.

    Returns the new numbers of this tree's forks, and of the block's clauses.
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
    record, forks = scratch.visits[np.uint64(n_visits)], left.reached & right.reached
    record.forks, record.default_left = forks, left.by_other | ~right.reached
    here, below = (level + split.is_right) * LANES, (level + 2) * LANES
    same = load(branches, here, LANES)
    store(branches, below, same)
    store(branches, below + LANES, same)
    while forks:
        lane = lowest_set_bit(forks)
        at, n_found = _clause_of(split, branches[np.uint64(here + lane)], lane, n_found, scratch)
        without, goes_left = 2 * np.int64(scratch.found[at].number) + 2, left.by_row >> lane & 1
        branches[np.uint64(below + lane)] = without - goes_left
        branches[np.uint64(below + LANES + lane)] = without - 1 + goes_left
        scratch.found_at[np.uint64(n_forks)] = at
        forks, n_forks = forks & (forks - 1), n_forks + 1
    return n_forks, n_found


@inlined
def _clause_of(
    split: Any, branch: int, lane: int, n_found: int, scratch: ForkScratch
) -> tuple[Any, int]:
    """The position of a fork's clause, and the new `n_found`. Forks that ask the same share one.

    Whether a clause is new is random, so it is always written, and kept only if it is.
    """
    key = np.uint64(np.int64(branch) << _BRANCH_SHIFT | split.player << _PLAYER_SHIFT | lane)
    slot, free = key * _HASH_FACTOR >> np.uint64(64 - _HASH_BITS), np.uint64(n_found)
    new, at = scratch.found[free], min(np.uint64(scratch.recent[slot]), free)
    new.key, new.value, new.number, new.output = (
        key,
        0.0,
        scratch.counts[np.uint64(lane)],
        split.output,
    )
    old = scratch.found[at]
    is_new = (old.key != key) | (old.output != split.output) | (at == free)
    at += (free - at) * np.uint64(is_new)
    scratch.recent[slot] = at
    scratch.counts[np.uint64(lane)] += is_new
    return at, n_found + is_new


@inlined
def add_values(splits: Splits, n_visits: int, n_forks: int, scratch: ForkScratch) -> None:
    """Go back up one tree, working out the defaults, and add each fork's value to its clause."""
    defaults = scratch.defaults
    for number in range(n_visits - 1, -1, -1):
        record = scratch.visits[np.uint64(number)]
        split, forks = splits[np.uint64(record.position)], record.forks
        below, n_subtrees = 2 * (np.int64(split.depth) + 1) * LANES, np.int64(split.n_subtrees)
        left = load(defaults, below, LANES) * ((n_subtrees + 1) >> 1) + split.left_value
        right = load(defaults, below + LANES, LANES) * (n_subtrees >> 1) + split.right_value
        default = select(record.default_left, left, right)
        store(defaults, below + (split.is_right - 2) * LANES, default)
        store(defaults, below, select(record.default_left, right, left) - default)
        n_forks -= count_set_bits(forks)
        fork = n_forks
        while forks:
            clause = scratch.found[scratch.found_at[np.uint64(fork)]]
            clause.value += defaults[np.uint64(below + lowest_set_bit(forks))]
            forks, fork = forks & (forks - 1), fork + 1


@compiled
def _sort_by_lane(found: NDArray[Any], counts: Ints, clauses: Clauses, matters: Bools) -> None:
    """Fill `clauses` and `matters`. `counts` become the lanes' starts."""
    start = 0
    for lane in range(LANES):
        counts[lane], start = start, start + counts[lane]
    for position in range(len(clauses)):
        given = found[position]
        key: Any = np.int64(given.key)
        lane, player = key % LANES, (key & (1 << _BRANCH_SHIFT) - 1) >> _PLAYER_SHIFT
        clause = clauses[np.uint64(counts[np.uint64(lane)] + given.number)]
        clause.value, clause.branch = given.value, key >> _BRANCH_SHIFT
        clause.player, clause.output = player, given.output
        matters[np.uint64(lane), np.uint64(player)] = True
