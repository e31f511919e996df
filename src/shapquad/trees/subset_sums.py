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
from itertools import pairwise

import numpy as np

from shapquad.arrays import Floats, Ints, Whole, runs_within, starts_of
from shapquad.budgets import CACHE_BYTES, TASK_BYTES
from shapquad.core.threads import finish_step, run_tasks
from shapquad.jit.aligned import aligned_empty, aligned_zeros
from shapquad.jit.compiling import compiled
from shapquad.jit.vectors import count_set_bits, keep_rolled, load, splat, store
from shapquad.trees.bundles import WIDTH
from shapquad.trees.flatten import MOST_BITS, Splits
from shapquad.trees.lookup import PatternTables, TableStage
from shapquad.trees.patterns import BATCH_ROWS, Literals, find_patterns, place_of, planes_of
from shapquad.trees.route import Bits
from shapquad.trees.soft_tree import moments
from shapquad.trees.stages import MANY_LANES, MOST_ROWS_PER_TASK, Branches

# Rows of the scratch array `path`. A player's rank is its order of appearance on the path.
_SPLIT_AT_LEVEL, _RANK_AT_LEVEL, _PLAYER_OF_RANK, _FAILED_IF_CLEAR, _FAILED_IF_SET = range(5)
_PATH_ROWS = 5
# Neighbouring rows often have one pattern. Separate tallies spare them waiting for each other.
_N_TALLIES = 4


class InterventionalTables(TableStage):
    """Fills its tables from the histogram of the background's patterns."""

    def _prepare(self) -> PatternTables:
        background, (bundles, subsets) = self.problem.background, self._lay_out()
        assert background is not None
        # The pieces come in ascending size. Those of a run have equally many patterns, and the
        # run's scratch stays in the cache.
        n_patterns = 1 << np.maximum.accumulate(self._layouts["n_bits"])
        n_tables = np.bincount(bundles.pieces, minlength=len(n_patterns))
        n_bytes, runs = 8 * WIDTH * n_tables * n_patterns, list[slice]()
        firsts = np.flatnonzero(np.diff(n_patterns, prepend=0)).tolist()
        for first, end in pairwise([*firsts, len(n_bytes)]):
            alike = runs_within(n_bytes[first:end], CACHE_BYTES / 2)
            runs += [slice(first + run.start, first + run.stop) for run in alike]
        first_lines = starts_of(n_patterns[bundles.pieces])
        lines = aligned_empty(first_lines[-1], WIDTH)
        histograms = {
            run.start: aligned_zeros(run.stop - run.start, n_patterns[run.start]) for run in runs
        }

        def route(start: int) -> tuple[Bits, Floats]:
            others = slice(start, start + MOST_ROWS_PER_TASK)
            bits = self.route(background.rows[others], MANY_LANES)
            weights = background.weights[others]
            return planes_of(bits), np.pad(weights, (0, -len(weights) % MOST_BITS))

        def count(routed: list[tuple[Bits, Floats]], run: slice) -> None:
            literals = self.literals._replace(starts=self.literals.starts[run.start :])
            patterns = aligned_empty(BATCH_ROWS, dtype=np.uint16)
            tallies = aligned_zeros(n_patterns[run.start], _N_TALLIES)
            for planes, weights in routed:
                _count_patterns(literals, planes, weights, patterns, tallies, histograms[run.start])
                finish_step()

        starts = range(0, len(background.weights), MOST_ROWS_PER_TASK)
        step = max(1, 8 * TASK_BYTES // (MOST_ROWS_PER_TASK * len(self.conditions)))
        for first in range(0, len(starts), step):
            run_tasks(partial(count, run_tasks(route, starts[first : first + step])), runs)

        means = moments(self.problem.index, int(self.pieces.most_players.max()))
        by_piece, first_tables = np.argsort(bundles.pieces, kind="stable"), starts_of(n_tables)

        def fill(run: slice) -> None:
            size = n_patterns[run.start]
            scratch = (
                np.empty((_PATH_ROWS, self.pieces.n_levels + MOST_BITS), np.int64),
                np.empty(size, np.int32),
                np.empty(size),
                aligned_zeros(size, WIDTH),
            )
            pieces = self.pieces.splits, self.pieces.starts[run.start :], self._pattern_branches
            tables = first_tables[run.start :], by_piece, subsets, first_lines
            _fill_tables(pieces, tables, histograms[run.start], means, scratch, lines)

        run_tasks(fill, runs)
        return PatternTables(bundles.starts, bundles.targets, bundles.pieces, first_lines, lines)


@compiled
def _count_patterns(
    literals: Literals,
    planes: Bits,
    weights: Floats,
    patterns: Bits,
    tallies: Floats,
    histograms: Floats,
) -> None:
    """Add each row's weight to `histograms[piece, pattern]`.

    `weights` is padded to a multiple of MOST_BITS. `tallies`, (patterns, _N_TALLIES), holds zeros.
    """
    for piece in range(len(histograms)):
        for first in range(0, len(weights), MOST_BITS):
            keep_rolled()
            if first % BATCH_ROWS == 0:
                find_patterns(literals, piece, planes, first // BATCH_ROWS, patterns, 0)
            for row in range(MOST_BITS):
                pattern = patterns[np.uint64(place_of(first) + place_of(row))]
                tallies[pattern, row % _N_TALLIES] += weights[np.uint64(first + row)]
        for pattern in range(histograms.shape[1]):
            keep_rolled()
            for tally in range(_N_TALLIES):
                histograms[piece, pattern] += tallies[pattern, tally]
                tallies[pattern, tally] = 0.0


@compiled
def _fill_tables(
    pieces: tuple[Splits, Ints, Branches],
    tables: tuple[Ints, Ints, Ints, Ints],
    histograms: Floats,
    moments: Floats,
    scratch: tuple[Ints, Ints, Floats, Floats],
    lines: Floats,
) -> None:
    """Write the sum of each piece's leaves to the lines of its tables.

    Args:
        tables: Where each piece starts in a list of tables, that list, the tables' subsets, and
            their first lines.
        histograms: (pieces, patterns), the background's weight on each pattern.
        moments: M[a, b] at [a + 1, b + 1].
    """
    (splits, piece_starts, branches), (path, failed, shares, sums) = pieces, scratch
    starts, by_piece, subsets, first_lines = tables
    n_patterns, order = histograms.shape[1], len(subsets)
    n_bits = count_set_bits(n_patterns - 1)
    for piece in range(len(histograms)):
        own_tables = by_piece[starts[piece] : starts[piece + 1]]
        for table in own_tables:
            for line in range(first_lines[table], first_lines[table + 1]):
                store(lines, line * WIDTH, splat(0.0, WIDTH))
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

            for table in own_tables:
                for column in range(WIDTH):
                    subset = 0
                    for rank in range(n_players):
                        for member in range(order):
                            player = subsets[member, table, column]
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
                    at = (first_lines[table] + pattern) * WIDTH
                    followed = n_sets - 1 - failed[pattern]
                    store(lines, at, load(lines, at, WIDTH) + load(sums, followed * WIDTH, WIDTH))
