"""Interventional values with a weight for each pair of rows, against a large background.

All that a small piece of a tree sees of a background row is its *pattern*: the way that it goes at
each split. So each explained row's weights are first added up by pattern, which is one vector
addition for eight pairs, and then the leaves meet patterns in place of rows. `trees.pairs` has the
formula for a leaf, and takes the paths that are too long for a pattern.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints, Matrix, Whole
from shapquad.budgets import KEPT_BYTES, TASK_BYTES
from shapquad.core.game import GameSpec
from shapquad.core.threads import in_steps, run_tasks
from shapquad.indices import Index
from shapquad.jit.aligned import aligned_zeros
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import count_set_bits, load, lowest_set_bit, select, splat, store
from shapquad.models.trees import TreeEnsemble
from shapquad.trees.costs import PAIRS_LEFT_PER_PLAYER
from shapquad.trees.flatten import Splits
from shapquad.trees.forest import Forest, cheapest_cut
from shapquad.trees.pairs import PairStage
from shapquad.trees.plan import walk_stages
from shapquad.trees.route import Bits, route_blocks, to_blocks
from shapquad.trees.stages import MANY_LANES, Problem, run_stages

ROWS = 8  # explained rows at once, whose weights for one background row fill a cache line
_MOST_BITS = 14  # a longer pattern's weights would not stay in the cache
_MOST_OTHERS = 2**15  # background rows at once, whose weights are read again for each piece
_PIECES_PER_TASK = 64  # enough to outweigh the allocation of a task's working arrays
# Nanoseconds for ROWS explained rows. Only their ratios matter.
_ADD_PER_OTHER = 2.0  # per piece and background row
_LEAF_PER_PATTERN, _LEAF_PER_SET = 2.0, 5.0  # per leaf, and pattern or set of its players
_WALK_PER_SPLIT, _WALK_PER_LEAF = 1.0, 16.0  # per background row, in the pair walk


class _Scratch(NamedTuple):
    """Working arrays. A player's rank is its order of appearance on the path."""

    patterns: Bits  # of the background's rows
    row_patterns: Bits
    by_pattern: Floats  # (patterns, ROWS) weights
    by_set: Floats  # (sets, ROWS) the weight of the background rows that fail just these ranks
    failed: Bits  # (levels, 2, patterns) the ranks failed down to a split's left and right edge
    ranks: Ints  # (levels,) of the path's splits
    targets: Ints  # (ranks,)
    alive: Ints  # (sets,) the mask of explained rows that fail none of these ranks
    worth: Floats  # (2, ranks + 1, ROWS) a gain and a loss for each size of such a set


class PairTables:
    """Has the `solve_weighted` of a tree game's solver for order 1, for the same `subsets`."""

    def __init__(self, trees: TreeEnsemble, spec: GameSpec, index: Index, subsets: Ints) -> None:
        forest, background = Forest(trees, spec.players, spec.n_players), spec.background
        assert background is not None
        self._forest, self._background, self._players = forest, background, subsets[:, 0]
        self._problem = Problem(forest, background, index, 1, MANY_LANES, walks_pairs=True)
        n_others, bytes_per_row = len(background.weights), max(1, len(forest.conditions)) / 8
        step = min(_MOST_OTHERS, MANY_LANES * max(1, int(TASK_BYTES / bytes_per_row / MANY_LANES)))
        self._slabs = [slice(first, first + step) for first in range(0, n_others, step)]
        self._slabs_to_keep, self._kept = KEPT_BYTES / (step * bytes_per_row), dict[int, Bits]()
        tabulated, walked = _cheapest_pieces(forest.splits, n_others, len(self._slabs))
        self._pieces = forest.cut(tabulated)
        self._places = np.searchsorted(forest.subsets(1)[:, 0], self._pieces.splits["player"])
        self._walks = [build() for build in walk_stages(self._problem, walked, PairStage)]

    def solve_weighted(self, rows: Matrix, pair_weights: Floats) -> Floats:
        forest, used = self._forest, self._forest.subsets(1)[:, 0]
        n_targets = len(used) * forest.n_outputs
        sums = run_stages(self._walks, rows, n_targets, MANY_LANES, pair_weights)
        groups = [slice(first, first + ROWS) for first in range(0, len(rows), ROWS)]
        row_bits = [self._route(rows[group]) for group in groups]
        for number, slab in enumerate(in_steps(self._slabs if len(self._pieces) else [])):
            if (bits := self._kept.get(number)) is None:
                bits = self._route(self._background.rows[slab])
                if number < self._slabs_to_keep:
                    self._kept[number] = bits
            for group, own_bits in in_steps(list(zip(groups, row_bits, strict=True))):
                given = pair_weights[group, slab].T
                weights = aligned_zeros(*given.shape[:2], ROWS)
                weights[:, :, : given.shape[2]] = given
                solve = partial(self._solve_pieces, own_bits, bits, weights, n_targets)
                for part in run_tasks(solve, range(0, len(self._pieces), _PIECES_PER_TASK)):
                    sums[group] += part.T[: given.shape[2]]
        by_player = np.zeros((len(rows), forest.n_players, forest.n_outputs))
        by_player[:, used] = sums.reshape(len(rows), len(used), forest.n_outputs)
        return by_player[:, self._players]

    def _route(self, rows: Matrix) -> Bits:
        """(conditions, blocks), so that a piece reads each of its conditions in one run."""
        forest = self._forest
        return route_blocks(forest.conditions, forest.words, to_blocks(rows, MANY_LANES)).T.copy()

    def _solve_pieces(
        self, row_bits: Bits, bits: Bits, weights: Floats, n_targets: int, first: int
    ) -> Floats:
        starts = self._pieces.starts[first : first + _PIECES_PER_TASK + 1]
        n_bits = int(np.diff(starts).max())
        scratch = _Scratch(
            np.empty(bits.shape[1] * MANY_LANES, np.uint16),
            np.empty(MANY_LANES, np.uint16),
            aligned_zeros(ROWS << n_bits),
            aligned_zeros(ROWS << n_bits),
            np.zeros((n_bits + 1, 2, 1 << n_bits), np.uint16),
            np.empty(n_bits, np.int64),
            np.empty(n_bits, np.int64),
            np.empty(1 << n_bits, np.int64),
            aligned_zeros(2, n_bits + 1, ROWS),
        )
        out, pieces = aligned_zeros(n_targets, ROWS), (self._pieces.splits, starts, self._places)
        _add_pieces(pieces, self._problem.moments, row_bits, bits, weights, scratch, out)
        return out


def _cheapest_pieces(splits: Splits, n_others: int, n_slabs: int) -> tuple[Ints, Ints]:
    """The roots of the pieces to tabulate, and of those to walk."""
    n_leaves = splits["size"] + 1.0
    n_bits = splits["size"].astype(np.int64) + splits["depth"]
    n_patterns, n_sets = (
        2.0 ** np.minimum(n, _MOST_BITS) for n in (n_bits, splits["most_players"])
    )
    leaf = _LEAF_PER_PATTERN * n_patterns + _LEAF_PER_SET * n_sets
    tables = _ADD_PER_OTHER * n_others + n_slabs * n_leaves * leaf
    tables[n_bits > _MOST_BITS] = np.inf
    alive = PAIRS_LEFT_PER_PLAYER ** ((splits["n_players"] + splits["most_players"]) / 2)
    walk = n_others * (_WALK_PER_SPLIT * n_bits + _WALK_PER_LEAF * n_leaves * alive)
    is_root, is_table = cheapest_cut(splits, np.minimum(tables, walk)), tables < walk
    return np.flatnonzero(is_root & is_table), np.flatnonzero(is_root & ~is_table)


@inlined
def _find_patterns(splits: Splits, first: int, end: int, bits: Bits, patterns: Bits) -> None:
    """Bit i of a row's pattern is that of the condition of split `first + i`."""
    for block in range(bits.shape[1]):
        pattern = splat(np.uint16(0), MANY_LANES)
        for position in range(first, end):
            with_bit = pattern | np.uint16(1 << (position - first))
            pattern = select(bits[splits[position].condition, block], with_bit, pattern)
        store(patterns, block * MANY_LANES, pattern)


@inlined
def _add_leaf(
    scratch: _Scratch, failed: Bits, n_ranks: Whole, value: float, moments: Floats, out: Floats
) -> None:
    """Meet each explained row with each set of ranks that background rows fail."""
    by_set, alive, worth = scratch.by_set, scratch.alive, scratch.worth
    for members in range(1 << n_ranks):
        store(by_set, members * ROWS, splat(0.0, ROWS))
    for pattern in range(len(failed)):
        at = np.int64(failed[pattern]) * ROWS
        store(by_set, at, load(by_set, at, ROWS) + load(scratch.by_pattern, pattern * ROWS, ROWS))

    alive[0] = (1 << ROWS) - 1
    for rank in range(n_ranks):
        follow = np.int64(0)
        for row in range(ROWS):
            follow |= (1 ^ (np.int64(failed[scratch.row_patterns[row]]) >> rank & 1)) << row
        for members in range(1 << rank):
            alive[members + (1 << rank)] = alive[members] & follow
    for row in range(ROWS):
        b = count_set_bits(np.int64(failed[scratch.row_patterns[row]]))
        for a in range(n_ranks + 1):
            worth[0, a, row] = value * moments[a, b + 1]
            worth[1, a, row] = value * moments[a + 1, b]

    losses = splat(0.0, ROWS)
    for members in range(1 << n_ranks):
        if alive[members]:
            weight = select(alive[members], load(by_set, members * ROWS, ROWS), 0.0)
            a, others = count_set_bits(members), members
            gain = weight * load(worth, a * ROWS, ROWS)
            losses += weight * load(worth, (worth.shape[1] + a) * ROWS, ROWS)
            while others:
                at = scratch.targets[lowest_set_bit(others)] * ROWS
                store(out, at, load(out, at, ROWS) + gain)
                others &= others - 1
    for rank in range(n_ranks):
        at = scratch.targets[rank] * ROWS
        store(out, at, load(out, at, ROWS) - select(~alive[1 << rank], losses, 0.0))


@compiled
def _add_pieces(
    pieces: tuple[Splits, Ints, Ints],
    moments: Floats,
    row_bits: Bits,
    bits: Bits,
    weights: Floats,
    scratch: _Scratch,
    out: Floats,
) -> None:
    """Add the values of ROWS rows against some of the background to `out[target]`.

    Args:
        pieces: The splits, where each piece starts, and each split's place among the players.
        moments: M[a, b] at [a + 1, b + 1].
        weights: (outputs, background rows, ROWS).
    """
    (splits, starts, places), by_pattern, failed = pieces, scratch.by_pattern, scratch.failed
    n_outputs, n_others, patterns = weights.shape[0], weights.shape[1], scratch.patterns
    for piece in range(len(starts) - 1):
        first, end = starts[piece], starts[piece + 1]
        n_patterns, output = 1 << (end - first), np.int64(splits[first].output)
        _find_patterns(splits, first, end, bits, patterns)
        _find_patterns(splits, first, end, row_bits, scratch.row_patterns)
        for pattern in range(n_patterns):
            store(by_pattern, pattern * ROWS, splat(0.0, ROWS))
        for other in range(n_others):
            at = np.int64(patterns[np.uint64(other)]) * ROWS
            weight = load(weights, (output * n_others + other) * ROWS, ROWS)
            store(by_pattern, at, load(by_pattern, at, ROWS) + weight)

        for position in range(first, end):
            split, bit = splits[position], position - first
            depth, n_ranks = np.int64(split.depth), np.int64(split.n_players)
            rank = scratch.ranks[np.int64(split.earlier) - 1] if split.earlier else n_ranks - 1
            scratch.ranks[depth] = rank
            scratch.targets[rank] = places[position] * n_outputs + output
            above, is_swapped = failed[depth, split.is_right], np.int64(split.is_swapped)
            for side in range(2):
                below = failed[depth + 1, side, :n_patterns]
                for pattern in range(n_patterns):
                    leaves = (pattern >> bit & 1) ^ is_swapped ^ side ^ 1
                    below[pattern] = above[pattern] | leaves << rank
                value = split.right_value if side else split.left_value
                if value != 0.0:
                    _add_leaf(scratch, below, n_ranks, value, moments, out)
