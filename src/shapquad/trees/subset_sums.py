"""Tables for the interventional game, in time that does not grow with the explained rows.

Take a leaf with value v and d players. A row *fails* a player if it does not follow one of that
player's edges. The leaf is reached under the coalition S if the explained row fails no player in S
and the background row fails none outside it. So with N(S), the share of the background that fails
only players in S, the subset T of k players gets

    sum over S that the row does not fail of  v N(S) (-1)^|T - S| M[|S - T|, d - k - |S - T|]

where M[a, b] is the mean of t^a (1 - t)^b under the index. Both N and this are sums over subsets,
which take d 2^d steps for all sets at once.
"""

from functools import partial

import numpy as np

from shapquad.arrays import Floats, Ints, Whole
from shapquad.budgets import TASK_BYTES
from shapquad.core.threads import finish_step, run_tasks
from shapquad.jit.aligned import aligned_empty, aligned_zeros
from shapquad.jit.compiling import compiled
from shapquad.jit.vectors import count_set_bits, load, store, store_rounded
from shapquad.trees.bundles import WIDTH
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.lookup import Filling, TableStage
from shapquad.trees.patterns import BATCH_ROWS, Literals, find_patterns, place_of, planes_of
from shapquad.trees.route import Bits
from shapquad.trees.soft_tree import moments
from shapquad.trees.stages import MANY_LANES, MOST_ROWS_PER_TASK, Branches

# Rows of the scratch array `path`. A player's rank is its order of appearance on the path.
_SPLIT_AT_LEVEL, _RANK_AT_LEVEL, _PLAYER_OF_RANK, _FAILED_IF_CLEAR, _FAILED_IF_SET = range(5)
_PATH_ROWS = 5


class InterventionalTables(TableStage):
    """Fills its tables from the histogram of the background's patterns."""

    def _fill(self, filling: Filling, runs: list[slice]) -> None:
        background, (terms, bundles, first_lines, lines) = self.problem.background, filling
        assert background is not None
        histograms = {
            run.start: aligned_zeros(run.stop - run.start, self._n_patterns[run.start])
            for run in runs
        }

        def route(start: int) -> tuple[Bits, Floats]:
            others = slice(start, start + MOST_ROWS_PER_TASK)
            bits = self.route(background.rows[others], MANY_LANES)
            return planes_of(bits), background.weights[others]

        def count(routed: list[tuple[Bits, Floats]], run: slice) -> None:
            literals = self.literals._replace(starts=self.literals.starts[run.start :])
            patterns = aligned_empty(BATCH_ROWS, dtype=np.uint16)
            for planes, weights in routed:
                _count_patterns(literals, planes, weights, patterns, histograms[run.start])
                finish_step()

        starts = range(0, len(background.weights), MOST_ROWS_PER_TASK)
        step = max(1, 8 * TASK_BYTES // (MOST_ROWS_PER_TASK * len(self.conditions)))
        for first in range(0, len(starts), step):
            run_tasks(partial(count, run_tasks(route, starts[first : first + step])), runs)

        subsets = np.full((len(first_lines), WIDTH, self.problem.order), -1)
        subsets.reshape(-1, self.problem.order)[bundles.columns] = terms.players
        means = moments(self.problem.index, int(self.pieces.most_players.max()))

        def fill(run: slice) -> None:
            n_patterns, first_tables = self._n_patterns[run.start], bundles.first_tables
            own = slice(first_tables[run.start], first_tables[run.stop])
            scratch = (
                np.empty((_PATH_ROWS, self.pieces.n_levels + MOST_BITS), np.int64),
                np.empty(n_patterns, np.int32),
                np.empty(n_patterns),
                aligned_zeros(n_patterns, WIDTH),
            )
            pieces = self.pieces.splits, self.pieces.starts[run.start :], self._pattern_branches
            layout = first_tables[run.start : run.stop + 1] - own.start, subsets[own]
            tables = aligned_zeros(own.stop - own.start, n_patterns, WIDTH)
            _fill_tables(pieces, *layout, histograms[run.start], means, scratch, tables)
            _copy_lines(tables, first_lines[own], lines)

        run_tasks(fill, runs)


@compiled
def _count_patterns(
    literals: Literals, planes: Bits, weights: Floats, patterns: Bits, histograms: Floats
) -> None:
    """Add each row's weight to `histograms[piece, pattern]`."""
    for piece in range(len(histograms)):
        for row in range(len(weights)):
            if row % BATCH_ROWS == 0:
                find_patterns(literals, piece, planes, row // BATCH_ROWS, patterns, 0)
            histograms[piece, patterns[np.uint64(place_of(row))]] += weights[row]


@compiled
def _copy_lines(tables: Floats, first_lines: Ints, lines: Floats) -> None:
    n_tables, n_patterns, _ = tables.shape
    for table in range(n_tables):
        for pattern in range(n_patterns):
            line = load(tables, (table * n_patterns + pattern) * WIDTH, WIDTH)
            store_rounded(lines, (first_lines[table] + pattern) * WIDTH, line)


@compiled
def _fill_tables(
    pieces: tuple[Splits, Ints, Branches],
    table_starts: Ints,
    subsets: Ints,
    histograms: Floats,
    moments: Floats,
    scratch: tuple[Ints, Ints, Floats, Floats],
    tables: Floats,
) -> None:
    """Add each leaf's values to its piece's `tables[table, pattern, column]`.

    Args:
        subsets: (tables, WIDTH, order), the players of each column; -1 for none.
        histograms: (pieces, patterns), the background's weight on each pattern.
        moments: M[a, b] at [a + 1, b + 1].
    """
    (splits, piece_starts, branches), (path, failed, shares, sums) = pieces, scratch
    n_patterns, order = tables.shape[1], subsets.shape[2]
    n_bits = count_set_bits(n_patterns - 1)
    for piece in range(len(histograms)):
        for leaf in range(2 * piece_starts[piece], 2 * piece_starts[piece + 1]):
            split, leaf_is_right = splits[leaf >> 1], leaf & 1
            depth, n_players = np.int64(split.depth), split.n_players
            rank = path[_RANK_AT_LEVEL, split.earlier - 1] if split.earlier else n_players - 1
            path[_SPLIT_AT_LEVEL, depth], path[_RANK_AT_LEVEL, depth] = leaf >> 1, rank
            path[_PLAYER_OF_RANK, rank] = split.player
            value = split.right_value if leaf_is_right else split.left_value
            if value == 0.0 or n_players < order:
                continue

            # The ranks that each pattern fails.
            for bit in range(MOST_BITS):
                path[_FAILED_IF_CLEAR, bit] = path[_FAILED_IF_SET, bit] = 0
            is_right: Whole = leaf_is_right
            for level in range(depth, -1, -1):
                above = path[_SPLIT_AT_LEVEL, level]
                when = _FAILED_IF_CLEAR + (np.int64(branches[above].left_if_clear) ^ is_right)
                path[when, branches[above].bit] |= 1 << path[_RANK_AT_LEVEL, level]
                is_right = np.int64(splits[above].is_right)
            failed[0] = 0
            for bit in range(n_bits):
                if_clear, if_set = path[_FAILED_IF_CLEAR, bit], path[_FAILED_IF_SET, bit]
                half = np.uint64(1 << bit)
                for pattern in range(half):
                    failed[pattern + half] = failed[pattern] | if_set
                    failed[pattern] |= if_clear

            n_sets = 1 << n_players
            for members in range(n_sets):
                shares[members] = 0.0
            for pattern in range(n_patterns):
                shares[np.uint64(failed[pattern])] += value * histograms[piece, pattern]
            for rank in range(n_players):
                for pair in range(n_sets >> 1):
                    without = pair + (pair >> rank << rank)
                    shares[np.uint64(without + (1 << rank))] += shares[np.uint64(without)]

            for table in range(table_starts[piece], table_starts[piece + 1]):
                for column in range(WIDTH):
                    subset = 0
                    for rank in range(n_players):
                        for member in range(order):
                            player = subsets[table, column, member]
                            subset |= (player == path[_PLAYER_OF_RANK, rank]) << rank
                    for members in range(n_sets):
                        sums[members, column] = 0.0
                    for members in range(n_sets if count_set_bits(subset) == order else 0):
                        others = count_set_bits(members & ~subset)
                        weight = moments[others + 1, np.uint64(n_players - order - others + 1)]
                        sign = 1 - 2 * (count_set_bits(subset & ~members) & 1)
                        sums[members, column] = sign * weight * shares[members]
                for rank in range(n_players):
                    for pair in range(n_sets >> 1):
                        without = (pair + (pair >> rank << rank)) * WIDTH
                        at = without + (WIDTH << rank)
                        store(sums, at, load(sums, at, WIDTH) + load(sums, without, WIDTH))
                for pattern in range(n_patterns):
                    at = (table * n_patterns + pattern) * WIDTH
                    followed = n_sets - 1 - failed[pattern]
                    store(tables, at, load(tables, at, WIDTH) + load(sums, followed * WIDTH, WIDTH))
