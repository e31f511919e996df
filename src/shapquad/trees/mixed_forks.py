"""Trees as clauses, when a column may depend on several players. `forks` describes the clauses.

Against one background row, a split is a truth table over the choices of its column's players. It
forks on each of them who can still change the outcome. A *run* takes every fork without its player,
down to a leaf, and so finds the default of the branch that it started from.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Ints
from shapquad.core.clauses import CLAUSE, ClausePairGames, Clauses
from shapquad.core.pair_games import LANE_BITS, LANE_MASKS, LANES, Mixtures, PairGames
from shapquad.core.threads import finish_step
from shapquad.jit.compiling import compiled, inlined
from shapquad.memory import require_memory
from shapquad.trees.flatten import Splits
from shapquad.trees.forest import Forest
from shapquad.trees.forks import count_forks
from shapquad.trees.route import Bits, route_blocks, to_blocks

_ABSENT, _PRESENT, _OPEN = range(3)


class _Search(NamedTuple):
    """What the runs read, and their scratch.

    Attributes:
        sets: Each condition's set of players, which `sizes` and `members` describe.
        states: What the forks on the path have decided about each player.
        stack: The position and the clause of each of those forks.
    """

    sets: Ints
    sizes: Ints
    members: Ints
    masks: Ints
    states: Ints
    stack: Ints


def pair_games(forest: Forest, mixtures: Mixtures) -> PairGames:
    n_pairs, sets = mixtures.columns.shape[1], mixtures.set_of_column[forest.conditions["column"]]
    roots = forest.roots[np.argsort(forest.splits["output"][forest.roots], kind="stable")]
    matters, ends = np.zeros((n_pairs, forest.n_players), bool), np.zeros(n_pairs + 1, np.int64)
    clauses = np.empty(n_pairs * (1 + 2 * int(count_forks(forest))), CLAUSE)
    stack = np.empty((LANE_BITS * (forest.depth + 1), 2), np.int64)
    states, tables = np.empty(forest.n_players, np.int64), np.empty((LANES, len(sets)), np.int64)
    search = _Search(sets, mixtures.sizes, mixtures.members, LANE_MASKS.copy(), states, stack)
    for first in range(0, n_pairs, LANES):
        blocks = [to_blocks(each[first : first + LANES], LANES) for each in mixtures.columns]
        bits = np.vstack([route_blocks(forest.conditions, forest.words, each) for each in blocks])
        _fill_truth_tables(bits, sets, mixtures.sizes, mixtures.hybrid_of, tables)
        pair, end = first, min(first + LANES, n_pairs)
        given = forest.splits, roots, tables, search
        while (pair := _find_clauses(*given, pair, end, clauses, ends, matters)) < end:
            require_memory(3 * clauses.nbytes, "The forks of these trees", "Use smaller trees")
            clauses = np.concatenate([clauses.view(np.uint64)] * 2).view(CLAUSE)
        finish_step()
    return ClausePairGames(clauses[: ends[-1]], ends, matters, forest.n_outputs)


@compiled
def _fill_truth_tables(bits: Bits, sets: Ints, sizes: Ints, hybrid_of: Ints, tables: Ints) -> None:
    """Bit c of `tables[lane, condition]` says if choice c goes left, from (hybrids, conditions)."""
    for lane in range(LANES):
        for condition in range(len(sets)):
            without, within = np.int64(bits[0, condition]), np.int64(bits[1, condition])
            tables[lane, condition] = (without >> lane & 1) | (within >> lane & 1) << 1
    for condition in range(len(sets)):
        size = sizes[sets[condition]]
        if size > 1:
            for lane in range(LANES):
                table = np.int64(0)
                for choice in range(1 << size):
                    own = np.int64(bits[hybrid_of[sets[condition], choice], condition])
                    table |= (own >> lane & 1) << choice
                tables[lane, condition] = table


@inlined
def _given(table: int, mask: int, member: int, state: int) -> int:
    """The truth table once this member's state is known. `mask` holds the choices that have it."""
    within = table & mask | (table & mask) >> (1 << member) & ~mask
    without = table & ~mask | (table & ~mask) << (1 << member)
    return table if state == _OPEN else within if state == _PRESENT else without


@inlined
def _run(
    splits: Splits,
    tables: Ints,
    search: _Search,
    clauses: Clauses,
    position: int,
    branch: int,
    count: int,
    height: int,
) -> tuple[float, int]:
    """Add a clause at each fork from this split down. Returns the leaf's value and their number."""
    sets, sizes, members, masks, states, stack = search
    n_new, value = 0, 0.0
    while position >= 0:
        split = splits[np.uint64(position)]
        table, players = tables[split.condition], np.uint64(sets[split.condition])
        for member in range(sizes[players]):
            state = states[np.uint64(members[players, member])]
            table = _given(table, masks[member], member, state)
        for member in range(sizes[players]):
            without = _given(table, masks[member], member, _ABSENT)
            if without != table:
                clause, table = clauses[count + n_new], without
                clause.branch, clause.player = branch, members[players, member]
                clause.output, states[clause.player] = split.output, _ABSENT
                stack[height + n_new, 0], stack[height + n_new, 1] = position, count + n_new
                branch, n_new = 2 * (count + n_new) + 2, n_new + 1
        goes_right = 1 - ((table & 1) ^ split.is_swapped)
        if split.n_subtrees > goes_right:
            position += 1 + goes_right * splits[np.uint64(position + 1)].size
        else:
            value, position = split.right_value if goes_right else split.left_value, -1
    return value, n_new


@compiled
def _find_clauses(
    splits: Splits,
    roots: Ints,
    tables: Ints,
    search: _Search,
    first_pair: int,
    end_pair: int,
    clauses: Clauses,
    ends: Ints,
    matters: Bools,
) -> int:
    """Fill the last three for these pairs of one block. Returns the first pair that did not fit."""
    states, stack = search.states, search.stack
    for player in range(len(states)):
        states[player] = _OPEN
    for pair in range(first_pair, end_pair):
        own, count, own_tables = clauses[ends[pair] :], 0, tables[pair % LANES]
        for root in roots:
            position, height, opening = np.int64(root), 0, -1
            while position >= 0:
                if count + len(stack) > len(own):
                    return pair
                branch = max(0, 2 * opening + 1)
                default, n_new = _run(
                    splits, own_tables, search, own, position, branch, count, height
                )
                for number in range(count, count + n_new):
                    own[number].value, matters[pair, own[number].player] = -default, True
                if opening >= 0:
                    own[opening].value += default
                count, height, position = count + n_new, height + n_new, np.int64(-1)
                # The next run starts at the lowest fork whose player has not been present yet.
                while height and position < 0:
                    opening = stack[height - 1, 1]
                    player = own[opening].player
                    if states[player] == _PRESENT:
                        states[player], height = _OPEN, height - 1
                    else:
                        states[player], position = _PRESENT, stack[height - 1, 0]
        ends[pair + 1] = ends[pair] + count
    return end_pair
