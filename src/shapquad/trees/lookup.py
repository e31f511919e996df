"""Tables: a small piece is solved once for each pattern of bits, and the rows are looked up."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from shapquad.arrays import Bools, Floats, Ints, runs_within, starts_of
from shapquad.budgets import CACHE_BYTES
from shapquad.core.threads import n_threads, run_tasks
from shapquad.jit.aligned import aligned_empty, aligned_zeros
from shapquad.jit.compiling import compiled, inlined
from shapquad.jit.vectors import lanes_of, load, prefetch, select, splat, store, transpose
from shapquad.trees.flatten import MOST_BITS
from shapquad.trees.forest import Pieces
from shapquad.trees.route import Bits
from shapquad.trees.stages import MOST_ROWS_PER_TASK, Problem, RoutedRows, Stage, branches_of
from shapquad.trees.terms import SplitTerms
from shapquad.trees.walk import SoftWalk

WIDTH = 8  # values in a table's row: one cache line


class Literals(NamedTuple):
    """How routed bits make up each piece's pattern.

    Piece i has the literals `starts[i]:starts[i + 1]`. A literal sets its `pattern_bit` for the
    rows whose routed bit `condition` equals `sets_when`.
    """

    starts: Ints
    condition: Ints
    sets_when: Ints
    pattern_bit: Ints


class PatternTables(NamedTuple):
    """A stage's tables, (tables, patterns, WIDTH), and the target of each of their columns.

    Piece i has the tables `starts[i]:starts[i + 1]`. A column that is not used has the target -1.
    """

    starts: Ints
    targets: Ints
    values: Floats


def _number_within(group: Ints, key: Ints, n_groups: int) -> tuple[Ints, Ints, Ints]:
    """Number each group's distinct keys from 0.

    Returns each item's number, one item for each distinct key, and each group's count of them.
    """
    combined = group * (int(key.max(initial=0)) + 1) + key
    _, example, distinct = np.unique(combined, return_index=True, return_inverse=True)
    counts = np.bincount(group[example], minlength=n_groups)
    return distinct - starts_of(counts)[group], example, counts


class TableStage(Stage):
    """Pieces whose patterns have `n_bits` bits. Each has a table for every WIDTH of its targets.

    A bit stands for one condition. On the path to a piece, above its first real leaf, all that
    matters is whether a row follows all of a player's edges. So in the pieces where `merges_path`
    is set, those edges share one bit, which is set if the row fails the player.
    """

    fewest_rows = MOST_ROWS_PER_TASK

    def __init__(
        self,
        problem: Problem,
        pieces: Pieces,
        cost: float,
        n_bytes: float,
        n_bits: int,
        merges_path: Bools,
    ) -> None:
        super().__init__(problem, pieces, cost)
        self._n_bytes, self._n_patterns = n_bytes, 1 << n_bits
        splits, starts, routed_bit = pieces.splits, pieces.starts, self.branches["bit"]
        piece_of_split = np.repeat(np.arange(len(pieces)), np.diff(starts))
        # A split is merged if neither it nor any above it has a second subtree or a real leaf.
        n_branching = starts_of((splits["n_subtrees"] != 1) | (splits["right_value"] != 0))
        is_merged = n_branching[1:] == n_branching[starts[piece_of_split]]
        is_merged &= merges_path[piece_of_split]
        key = np.where(is_merged, len(self.conditions) + splits["player"], routed_bit)
        bit, example, _ = _number_within(piece_of_split, key, len(self.pieces))
        # Each merged edge can set its shared bit. Any other bit needs only one of its splits.
        is_literal = is_merged.copy()
        is_literal[example] = True
        self.literals = Literals(
            starts_of(is_literal)[starts],
            routed_bit[is_literal],
            np.where(is_merged, splits["is_swapped"], 1)[is_literal].astype(np.int8),
            (1 << bit[is_literal]).astype(np.uint16),
        )
        # How each split reads a pattern, where `branches` say how it reads the routed bits.
        self._pattern_branches = branches_of(bit, splits["is_swapped"] | is_merged)

    @property
    def prepared_bytes(self) -> float:
        return self._n_bytes

    def _prepare(self) -> PatternTables:
        pieces, (terms, targets) = self.pieces, self.terms()
        piece_of_term = np.repeat(np.arange(len(pieces)), np.diff(terms.starts[pieces.starts]))
        number, _, counts = _number_within(piece_of_term, targets, len(pieces))
        starts = starts_of(-(-counts // WIDTH))
        columns = starts[piece_of_term] * WIDTH + number
        tables = PatternTables(
            starts,
            np.full((starts[-1], WIDTH), -1, np.int32),
            aligned_empty(starts[-1], self._n_patterns, WIDTH),
        )
        tables.targets.flat[columns] = targets
        runs = list(runs_within(np.diff(starts) * self._n_patterns * WIDTH * 8, CACHE_BYTES))
        # Threads that first touch the same huge page wait for each other, so they start apart.
        apart = -(-len(runs) // n_threads())
        runs = [run for first in range(apart) for run in runs[first::apart]]
        self._fill(tables, terms, columns, runs)
        return tables

    @abstractmethod
    def _fill(
        self, tables: PatternTables, terms: SplitTerms, columns: Ints, runs: list[slice]
    ) -> None:
        """Fill in the values, a task for each run of pieces. Each term has one of `columns`."""

    def run(self, rows: RoutedRows, prepared: PatternTables) -> None:
        patterns = np.empty(len(rows.bits) * self.problem.lanes, np.uint16)
        _look_up(self.literals, *prepared, rows.bits, patterns, rows.out)


class PathDependentTables(TableStage):
    """Fills its tables by walking the pieces with every pattern as a row."""

    def _fill(
        self, tables: PatternTables, terms: SplitTerms, columns: Ints, runs: list[slice]
    ) -> None:
        lanes = self.problem.lanes
        patterns = np.arange(max(lanes, self._n_patterns)).reshape(-1, 1, lanes)
        is_set = (patterns >> np.arange(MOST_BITS)[:, None] & 1).astype(np.uint8)
        bits = np.packbits(is_set, axis=2, bitorder="little").view(f"<u{lanes // 8}")[:, :, 0]
        # Each run has an array of its own, so its targets count from its first table.
        for run in runs:
            own = slice(*terms.starts[self.pieces.starts[[run.start, run.stop]]])
            columns[own] -= tables.starts[run.start] * WIDTH
        walk = SoftWalk(self.pieces, self._pattern_branches, terms, columns, self.problem.index)

        def fill(run: slice) -> None:
            first, end = tables.starts[[run.start, run.stop]]
            out = aligned_zeros(len(bits), (end - first) * WIDTH, lanes)
            walk.add_values(bits, walk.arrays, out, run)
            by_table = out.reshape(len(bits), end - first, WIDTH, lanes).transpose(1, 0, 3, 2)
            by_table = by_table[:, :, : self._n_patterns]
            tables.values[first:end].reshape(by_table.shape)[:] = by_table

        run_tasks(fill, runs)


@inlined
def find_patterns(literals: Literals, piece: int, bits: Bits, block: int, patterns: Bits) -> None:
    lanes = lanes_of(bits)
    pattern = splat(np.uint16(0), lanes)
    for literal in range(np.uint64(literals.starts[piece]), np.uint64(literals.starts[piece + 1])):
        routed = bits[block, np.uint64(literals.condition[literal])]
        is_set = routed ^ (literals.sets_when[literal] - 1)
        pattern = select(is_set, pattern | literals.pattern_bit[literal], pattern)
    store(patterns, block * lanes, pattern)


@compiled
def _look_up(
    literals: Literals,
    table_starts: Ints,
    targets: Ints,
    tables: Floats,
    bits: Bits,
    patterns: Bits,
    out: Floats,
) -> None:
    """Add `tables[table, pattern]` to `out[block, targets[table]]`. `patterns` is scratch."""
    lanes = lanes_of(bits)
    n_blocks, table_size = len(bits), tables.shape[1] * WIDTH
    for piece in range(len(table_starts) - 1):
        for block in range(n_blocks):
            find_patterns(literals, piece, bits, block, patterns)
        for table in range(table_starts[piece], table_starts[piece + 1]):
            at = table * table_size
            for block in range(n_blocks):
                # Rows read a table in random order, which the processor cannot foresee.
                for line in range(4):
                    prefetch(tables, at + table_size + (4 * block + line) * WIDTH)
                for lane in range(0, lanes, WIDTH):
                    row = np.uint64(block * lanes + lane)
                    values = transpose(
                        (
                            load(tables, at + WIDTH * patterns[row], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(1)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(2)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(3)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(4)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(5)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(6)], WIDTH),
                            load(tables, at + WIDTH * patterns[row + np.uint64(7)], WIDTH),
                        )
                    )
                    for column in range(WIDTH):
                        target = targets[np.uint64(table), column]
                        if target >= 0:
                            to = (block * out.shape[1] + target) * lanes + lane
                            store(out, to, load(out, to, WIDTH) + values[column])
