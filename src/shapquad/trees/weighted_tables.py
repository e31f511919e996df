"""Interventional values under LANES weightings of the background at once, for small pieces.

The weights are added up by pattern, which is one vector addition for each piece and background
row. The leaves then meet only the distinct patterns of the background and of the explained rows.

With N(S) and M as in `subset_sums`, take a leaf with value v and d players, and a row that fails
none of the set R but all the others. Over the subsets S of R, with s players each, let

    G(R) = sum of v N(S) M[s - 1, d - s]        H(R) = G(R) + sum of v N(S) M[s, d - s - 1]

Then player j gets G(R) - H(R - {j}), so three sums over subsets serve every row and player.
"""

from __future__ import annotations

import copy
from functools import partial
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Floats, Ints, Whole, starts_of
from shapquad.budgets import TASK_BYTES
from shapquad.core.threads import n_threads, run_tasks, split_rows
from shapquad.jit.aligned import aligned_empty, aligned_zeros
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import add_to, count_set_bits, load, splat, store
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.patterns import (
    BATCH_ROWS,
    Literals,
    find_patterns,
    literals_of,
    place_of,
    planes_of,
)
from shapquad.trees.route import Bits
from shapquad.trees.stages import MANY_LANES, Branches, Problem, RoutedRows, Stage

LANES = 8  # weightings at once, whose weights for one background row fill a cache line
# This many rows' sums, and this many background rows' weights, stay close to the core.
ROWS_AT_ONCE, _OTHERS_AT_ONCE = 1024, 8192


class _Scratch(NamedTuple):
    """Working arrays for one piece. A player's rank is its order of appearance on a path."""

    patterns: Bits  # of a batch of rows
    row_places: Bits  # the place in `listed` of each row's pattern, but at first the pattern
    places: Ints  # each pattern's place in `listed`, or -1
    listed: Bits  # the rows' distinct patterns, and then the background's
    failed: Bits  # (levels, 2, listed) the ranks failed down to a split's left and right edge
    ranks: Ints  # of the path's splits
    columns: Ints  # of `table`, for each rank
    targets: Ints  # of each column
    sums: Floats  # (2, sets, LANES): G and H
    table: Floats  # (columns, the rows' distinct patterns, LANES)


class WeightedTables(Stage):
    """Pieces of one output. Its targets are the forest's `subsets(1)`, without an output axis.

    A row's values are those under each weighting, times its LANES numbers in `per_row`.

    Attributes:
        keeps_background: Whether the background's routed bits are kept for the next weights.
    """

    is_kept = False  # the histograms depend on the weights
    fewest_rows = ROWS_AT_ONCE
    _weights: Floats

    def __init__(self, problem: Problem, positions: Ints, cost: float) -> None:
        """The pieces are rooted at these `positions` in the forest."""
        pieces, roots = problem.forest.cut(positions), problem.forest.splits.take(positions)
        super().__init__(problem, pieces, cost)
        # The background may be routed for each stage, so a stage has only its own conditions.
        used, self.branches["bit"] = np.unique(self.branches["bit"], return_inverse=True)
        self.conditions = self.conditions.take(used)
        self._literals, branches, layouts = literals_of(pieces, self.branches, roots["depth"] > 0)
        players, own_targets = np.unique(pieces.splits["player"], return_inverse=True)
        self._targets = np.searchsorted(problem.forest.subsets(1)[:, 0], players)
        self._pieces = pieces.splits, pieces.starts, branches, own_targets
        self._first_lines = starts_of(1 << layouts["n_bits"])
        self._n_patterns = 1 << int(layouts["n_bits"].max())
        self.keeps_background, self._routed = False, dict[int, Bits]()

    def under(self, weights: Floats) -> WeightedTables:
        """The stage for these (background rows, LANES) weights, which may have any sign."""
        stage = copy.copy(self)
        stage._weights = weights
        return stage

    def _prepare(self) -> Floats:
        """The histograms: a line of LANES weights for each pattern of each piece."""
        assert self.problem.background is not None
        histograms = aligned_zeros(self._first_lines[-1], LANES)

        def count(planes: Bits, weights: Floats, run: slice) -> None:
            literals = self._literals._replace(starts=self._literals.starts[run.start :])
            first_lines, patterns = self._first_lines[run], np.empty(BATCH_ROWS, np.uint16)
            _count_patterns(literals, planes, weights, first_lines, patterns, histograms)

        runs = split_rows(len(self.pieces), -(-len(self.pieces) // n_threads()))
        for first in range(0, len(self._weights), _OTHERS_AT_ONCE):
            others = slice(first, first + _OTHERS_AT_ONCE)
            if (planes := self._routed.get(first)) is None:
                planes = planes_of(self.route(self.problem.background.rows[others], MANY_LANES))
                if self.keeps_background:
                    self._routed[first] = planes
            run_tasks(partial(count, planes, self._weights[others]), runs)
        return histograms

    def run(self, rows: RoutedRows, prepared: Floats) -> None:
        n_levels, n_listed = self.pieces.n_levels, ROWS_AT_ONCE + self._n_patterns
        scratch = _Scratch(
            np.empty(BATCH_ROWS, np.uint16),
            np.empty(ROWS_AT_ONCE, np.uint16),
            np.empty(self._n_patterns, np.int32),
            np.empty(n_listed, np.uint16),
            np.zeros((n_levels, 2, n_listed), np.uint16),
            np.empty(n_levels, np.int64),
            np.empty(MOST_BITS, np.int64),
            np.empty(MOST_BITS + 1, np.int64),
            aligned_empty(2, self._n_patterns, LANES),
            aligned_empty(MOST_BITS, min(rows.n_rows, ROWS_AT_ONCE), LANES),
        )
        given = self._pieces, self._literals, self._first_lines, prepared, self.problem.moments
        rows_that_fit = TASK_BYTES / (8 * LANES * len(self._targets))
        for part in rows.in_parts(min(ROWS_AT_ONCE, rows_that_fit)):
            assert part.per_row is not None
            by_lane = aligned_zeros(len(self._targets), part.n_rows, LANES)
            _add_pieces(*given, planes_of(part.bits), scratch, by_lane)
            values = np.zeros((len(self._targets), len(part.out), MANY_LANES))
            by_row = values.reshape(len(values), -1)[:, : part.n_rows]
            np.einsum("trl,rl->tr", by_lane, part.per_row, out=by_row)
            part.out[:, self._targets] += values.transpose(1, 0, 2)


@inlined
def _pattern_of(literals: Literals, piece: int, planes: Bits, row: int, patterns: Bits) -> Whole:
    """The rows must be asked for in order. `patterns` holds those of the current batch."""
    if row % BATCH_ROWS == 0:
        find_patterns(literals, piece, planes, row // BATCH_ROWS, patterns, 0)
    return patterns[np.uint64(place_of(row))]


@compiled
def _count_patterns(
    literals: Literals,
    planes: Bits,
    weights: Floats,
    first_lines: Ints,
    patterns: Bits,
    out: Floats,
) -> None:
    """Add each row's weights to `out[first_lines[piece] + pattern]`."""
    for piece in range(len(first_lines)):
        first = first_lines[piece]
        for row in range(len(weights)):
            line = first + _pattern_of(literals, piece, planes, row, patterns)
            add_to(out, line * LANES, load(weights, row * LANES, LANES), 1.0)


@inlined
def _sum_over_subsets(sums: Floats, n_ranks: Whole) -> None:
    for rank in range(n_ranks):
        for pair in range((1 << n_ranks) >> 1):
            without = (pair + (pair >> rank << rank)) * LANES
            add_to(sums, without + (LANES << rank), load(sums, without, LANES), 1.0)


@inlined
def _add_leaf(
    scratch: _Scratch,
    failed: Bits,
    n_of_rows: Whole,
    histogram: Floats,
    n_ranks: Whole,
    value: float,
    moments: Floats,
) -> None:
    """Add a leaf to the table. `failed` has the ranks that each listed pattern fails."""
    g, h, table, n_sets = scratch.sums[0], scratch.sums[1], scratch.table, 1 << n_ranks
    for members in range(n_sets):
        store(g, members * LANES, splat(0.0, LANES))
    for place in range(np.uint64(n_of_rows), np.uint64(len(failed))):
        add_to(g, failed[place] * LANES, load(histogram, scratch.listed[place] * LANES, LANES), 1.0)
    _sum_over_subsets(g, n_ranks)
    for members in range(n_sets):
        s, share = count_set_bits(members), value * load(g, members * LANES, LANES)
        if_member = moments[np.uint64(s), np.uint64(n_ranks - s + 1)]
        if_not = moments[np.uint64(s + 1), np.uint64(n_ranks - s)]
        store(g, members * LANES, share * if_member)
        store(h, members * LANES, share * (if_member + if_not))
    _sum_over_subsets(g, n_ranks)
    _sum_over_subsets(h, n_ranks)
    for rank in range(n_ranks):
        first, others = scratch.columns[rank] * table.shape[1], ~(1 << rank)
        for place in range(n_of_rows):
            followed = n_sets - 1 - failed[np.uint64(place)]
            gain = load(g, followed * LANES, LANES) - load(h, (followed & others) * LANES, LANES)
            add_to(table, (first + place) * LANES, gain, 1.0)


@inlined
def _list_patterns(scratch: _Scratch, n_rows: int, histogram: Floats) -> tuple[int, int]:
    """Returns where the rows' distinct patterns end in `listed`, and where the background's do."""
    patterns, places, listed, count = scratch.row_places, scratch.places, scratch.listed, 0
    for pattern in range(len(histogram)):
        places[pattern] = -1
    for row in range(np.uint64(n_rows)):
        pattern = patterns[row]
        is_new = places[pattern] < 0
        place = count if is_new else places[pattern]
        listed[np.uint64(count)], places[pattern], patterns[row] = pattern, place, place
        count += is_new
    n_of_rows = count
    for line in range(len(histogram)):
        listed[np.uint64(count)] = line
        count += (load(histogram, line * LANES, LANES) != 0.0) != 0
    return n_of_rows, count


@compiled
def _add_pieces(
    pieces: tuple[Splits, Ints, Branches, Ints],
    literals: Literals,
    first_lines: Ints,
    histograms: Floats,
    moments: Floats,
    planes: Bits,
    scratch: _Scratch,
    out: Floats,
) -> None:
    """Add the rows' values to `out[target, row, lane]`.

    Args:
        pieces: The splits, where each piece starts, and each split's pattern bit and target.
        moments: M[a, b] at [a + 1, b + 1].
    """
    (splits, starts, branches, targets), table, n_rows = pieces, scratch.table, out.shape[1]
    for piece in range(len(starts) - 1):
        histogram = histograms[first_lines[piece] : first_lines[piece + 1]]
        for row in range(n_rows):
            scratch.row_places[row] = _pattern_of(literals, piece, planes, row, scratch.patterns)
        (n_of_rows, n_listed), n_columns = _list_patterns(scratch, n_rows, histogram), 0
        for position in range(starts[piece], starts[piece + 1]):
            split, branch = splits[position], branches[position]
            scratch.targets[n_columns], column = targets[position], 0
            while scratch.targets[column] != targets[position]:
                column += 1
            for place in range(n_of_rows if column == n_columns else 0):
                store(table, (column * table.shape[1] + place) * LANES, splat(0.0, LANES))
            n_columns += column == n_columns

            depth, n_ranks = np.int64(split.depth), np.int64(split.n_players)
            rank = scratch.ranks[np.int64(split.earlier) - 1] if split.earlier else n_ranks - 1
            scratch.ranks[depth], scratch.columns[rank] = rank, column
            above, of_rank = scratch.failed[depth, split.is_right], np.uint16(1 << rank)
            for side in range(2):
                value = split.right_value if side else split.left_value
                if value == 0.0 and side >= split.n_subtrees:
                    continue
                below, bit = scratch.failed[depth + 1, side, :n_listed], np.uint16(1 << branch.bit)
                follows = np.uint16(0 if branch.left_if_clear != side else bit)
                for place in range(np.uint64(n_listed)):
                    fails = np.uint16(scratch.listed[place] & bit) != follows
                    below[place] = above[place] | of_rank * fails
                if value != 0.0:
                    _add_leaf(scratch, below, n_of_rows, histogram, n_ranks, value, moments)

        for column in range(n_columns):
            first, to = column * table.shape[1], scratch.targets[column] * n_rows
            for row in range(n_rows):
                line = load(table, (first + scratch.row_places[np.uint64(row)]) * LANES, LANES)
                add_to(out, (to + row) * LANES, line, 1.0)
